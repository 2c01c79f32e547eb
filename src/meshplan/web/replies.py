"""Results as responses, in the same JSON as the command line prints."""

import json

from fastapi.responses import Response

from meshplan.formatting import plain


def reply(result: object, status: int = 200) -> Response:
    text = json.dumps(plain(result), allow_nan=False, separators=(",", ":"))
    return Response(text, status, media_type="application/json")
