"""The verdict, the terminal summary and the HTML report."""
