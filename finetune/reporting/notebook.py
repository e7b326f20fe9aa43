"""A run as a notebook shows it: the verdict, and its report's worst images."""

from finetune.artifacts.saved_run import SavedRun
from finetune.reporting.page import render_template
from finetune.reporting.summary import get_saved_verdict


def render_summary(run: SavedRun) -> str:
    """Only the text and the embedded images are taken from the report, never its markup."""
    from bs4 import BeautifulSoup

    report = run.directory.report
    text = report.read_text("utf-8", "replace") if report.exists() else ""
    cards = [
        (url, card.get_text(" ", strip=True))
        for card in BeautifulSoup(text, "html.parser").select(".cards figure")
        for image in card.select("img", limit=1)
        if (url := str(image.get("src"))).startswith("data:image/jpeg")
    ]
    verdict = get_saved_verdict(run)
    return render_template("notebook.html", verdict=verdict, cards=cards[:8], report=report)
