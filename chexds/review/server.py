"""The review page's server. It listens on loopback, and answers only requests that have its token.

The token is in each address and not in a cookie, which a browser would also send to other users' ports on the node.
"""

import logging
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.serving import make_server

from chexds.errors import ChexdsError, describe
from chexds.review.cases import PAGE, Cases, Marks
from chexds.review.pictures import Pictures
from chexds.runs.own_shards import find_shards
from chexds.runs.together import results_in
from chexds.stopping import Stopped

HOST = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # Patients' images stay out of the browser's folder.
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve(run: Path, shards: Sequence[str] | None, port: int, trust_code: bool, show: Callable[[str], None]) -> None:
    """Until it is interrupted."""
    app = create_app(run, shards, trust_code, token := secrets.token_urlsafe(24))
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # Its log of requests would hold the token.
    try:
        listening = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise ChexdsError(f"Cannot listen on port {port} ({error}). Choose another --port.") from error
    with listening, suppress(KeyboardInterrupt, Stopped):
        port = listening.getsockname()[1]
        server = make_server(HOST, port, app, threaded=True, fd=listening.fileno())
        show(
            f"The review is at http://{HOST}:{port}/{token}/\n"
            f"From another machine, first run `ssh -L {port}:{HOST}:{port} {socket.gethostname()}`. Ctrl-C ends it."
        )
        server.serve_forever()


def create_app(run: Path, shards: Sequence[str] | None, trust_code: bool, token: str) -> Flask:
    results = results_in(run)
    pictures, marks = Pictures(results, find_shards(results.run, shards), trust_code), Marks(results)
    cases_of = cache(lambda split: Cases(results, split) if split in {"val", "test"} else abort(404))
    cases_of("val")
    app = Flask(__name__, static_url_path=f"/{token}", static_folder="page")

    def case_at(split: str, row: int, column: int = 0) -> Cases:
        cases = cases_of(split)
        return cases if row < len(cases.rows) and column < len(cases.labels.classes) else abort(404)

    @app.before_request
    def require_token() -> None:
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            abort(403, "Open the whole address that `chexds review` printed.")

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    @app.errorhandler(ChexdsError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": describe(error)}, 500

    @app.get(f"/{token}/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get(f"/{token}/<split>/cases")
    def listing(split: str) -> dict[str, Any]:
        cases, marked, query = cases_of(split), marks.read(), request.args
        filters = {name.removeprefix("by:"): value for name, value in query.items() if name.startswith("by:") and value}
        kind, order = query.get("kind", "errors"), query.get("order", "worst")
        chosen = cases.select(kind, query.get("finding", type=int), filters, order, marked)
        start = max(0, query.get("start", 0, type=int))
        return {
            "run": results.home.name,
            "classes": cases.labels.classes,
            "groups": [[column, list(groups)] for column, groups in cases.groups.items()],
            "total": len(chosen),
            "page": PAGE,
            "marked": len(marked),
            "cases": [cases.describe(row, column, marked) for row, column in chosen[start : start + PAGE].tolist()],
        }

    @app.get(f"/{token}/<split>/<int:row>.png")
    def image(split: str, row: int) -> Response:
        return Response(pictures.image(case_at(split, row).rows[row]), mimetype="image/png")

    @app.get(f"/{token}/<split>/<int:row>/<int:column>.png")
    def heatmap(split: str, row: int, column: int) -> Response:
        return Response(pictures.heatmap(case_at(split, row, column).rows[row], column), mimetype="image/png")

    @app.route(f"/{token}/<split>/<int:row>/<int:column>/mark", methods=["PUT", "DELETE"])
    def mark(split: str, row: int, column: int) -> dict[str, int]:
        marks.set(case_at(split, row, column).mark_of(row, column), doubtful=request.method == "PUT")
        return {"marked": len(marks.read())}

    @app.get(f"/{token}/marks.csv")
    def export() -> Response:
        headers = {"Content-Disposition": "attachment; filename=doubtful-labels.csv"}
        return Response(Marks.text(marks.read()), mimetype="text/csv", headers=headers)

    return app
