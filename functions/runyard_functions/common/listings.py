"""Reads S3's listings without botocore's parser, which would take most of the time of a sweep or of `cache ls`."""

from datetime import datetime
from typing import Any
from xml.etree import ElementTree

_S3 = "{http://s3.amazonaws.com/doc/2006-03-01/}"


def parse_objects(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: object) -> None:
    """Takes each object's name, time and size out of a page, and leaves the rest of the page to botocore."""
    try:
        page = ElementTree.fromstring(response_dict["body"])
    except ElementTree.ParseError:
        return  # botocore retries a page that was cut short, and reports other answers.
    if objects := page.findall(f"{_S3}Contents"):
        customized_response_dict["Contents"] = [
            {
                "Key": each.findtext(f"{_S3}Key", ""),
                "LastModified": datetime.fromisoformat(each.findtext(f"{_S3}LastModified", "")),
                "Size": int(each.findtext(f"{_S3}Size", "")),
            }
            for each in objects
        ]
        page[:] = [each for each in page if each.tag != f"{_S3}Contents"]
        response_dict["body"] = ElementTree.tostring(page)
