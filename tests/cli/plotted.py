"""Reads a benchmark's plot back."""

from xml.etree import ElementTree


def texts_in(svg):
    return [each.text for each in ElementTree.parse(svg).iterfind(".//{*}text")]
