"""The page that shows the runs, the queue, the losses and the checkpoints."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader

from grpokit.runs.charts import chart
from grpokit.service.requests import Served

router = APIRouter(tags=["Status"])
# The page shows only the newest runs, and the newest checkpoints of each.
MAX_RUNS = 24
MAX_CHECKPOINTS = 10
_TEMPLATE = Environment(loader=PackageLoader("grpokit", ""), autoescape=True).get_template("service/page.html.jinja")
_POLICY = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}


@router.get("/health")
async def health() -> dict[str, str]:
    """Say that the server is up. This is the only call that needs no key."""
    return {"status": "ok"}


@router.get("/status")
async def status(service: Served) -> dict[str, object]:
    """Return the queue, and how much the server holds."""
    return service.jobs.summary() | {"runs": len(service.runs.live), "samplers": len(service.snapshots)}


@router.get("/", response_class=HTMLResponse)
def page(service: Served) -> HTMLResponse:
    runs = sorted(service.store.runs(), key=lambda run: run["id"] not in service.runs.live)
    for run in runs[:MAX_RUNS]:
        metrics = service.store.log(run["id"]).read_lines("metrics.jsonl")
        run["steps"] = metrics[-1]["step"] if metrics else 0
        run["chart"] = chart("Loss", "loss", [metrics])
        run["checkpoints"] = service.store.checkpoints(run["id"])
        run["is_live"] = run["id"] in service.runs.live
    facts = {"model": service.model.name, "queue": service.jobs.summary(), "count": len(runs), "most": MAX_CHECKPOINTS}
    html = _TEMPLATE.render(runs=runs[:MAX_RUNS], **facts)
    return HTMLResponse(html.encode(errors="replace"), headers=_POLICY)
