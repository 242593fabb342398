"""The names and sizes of a bucket's objects, which can be listed and deleted over S3's protocol at little cost."""

from xml.etree import ElementTree
from xml.sax.saxutils import escape

from runyard_local.standins.serving import Response

PAGE_SIZE = 1000
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"


class Bucket:
    def __init__(self):
        self.sizes = {}

    def list(self, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        names = sorted(name for name in self.sizes if name.startswith(prefix) and name > after)
        parts = [f"<IsTruncated>{str(len(names) > PAGE_SIZE).lower()}</IsTruncated>"]
        if len(names) > PAGE_SIZE:
            parts.append(f"<NextContinuationToken>{escape(names[PAGE_SIZE - 1])}</NextContinuationToken>")
        parts += (
            f"<Contents><Key>{escape(name)}</Key><LastModified>2025-01-01T00:00:00.000Z</LastModified>"
            f"<ETag>&quot;{'0' * 32}&quot;</ETag><Size>{self.sizes[name]}</Size>"
            "<StorageClass>STANDARD</StorageClass></Contents>"
            for name in names[:PAGE_SIZE]
        )
        return Response(200, f'<ListBucketResult xmlns="{_NAMESPACE}">{"".join(parts)}</ListBucketResult>'.encode())

    def delete(self, body):
        for key in ElementTree.fromstring(body).iter(f"{{{_NAMESPACE}}}Key"):
            self.sizes.pop(key.text, None)
        return Response(200, b"<DeleteResult/>")
