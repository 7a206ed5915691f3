"""dnnwrap models"""

import dnnwrap
from dnnwrap.cli import options, output


def models(json: options.Json = False) -> None:
    """List the models that ship with dnnwrap."""
    summaries = dnnwrap.list_models()
    if json:
        output.as_json(summaries)
        return
    rows = (
        (each.name, each.input, ", ".join(each.params), each.weights or "-", each.description)
        for each in summaries
    )
    output.table(("name", "input", "parameters", "default weights", "description"), rows)
