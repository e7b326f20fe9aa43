"""Readers, which turn a data source into an `Index`. Start at `sources.read_source`.

A source is a table (`formats/` parses it, `tables/` interprets it), a directory or archive
(`files/` lists it, `layouts/` interprets it), `tfrecords` or `arrays`. `corrections` and `groups`
then apply to the index of any source.
"""
