"""`clinfer inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from clinfer.cli import options
from clinfer.cli.layout import dimensions, number, say, shapes_line, size, tell_notes
from clinfer.cli.terminal import show, show_json
from clinfer.errors import ClinferError, UnsupportedError

if TYPE_CHECKING:
    from clinfer.tools.inspect.inspection import Outline, Schedule

_MOST_CONDITIONS = 6


def _show_outline(model: str, outline: "Outline") -> None:
    from clinfer.cli.tables import show_table

    weights = f"{outline.parameters:,} parameters ({size(outline.parameter_bytes)})"
    say(f"{model}: opset {outline.opset}, {sum(outline.operators.values())} nodes, {weights}")
    rows = [
        [f"{role} (optional)" if port.optional else role, port.name, port.type, dimensions(port.shape)]
        for role, ports in (("Input", outline.inputs), ("Output", outline.outputs))
        for port in ports
    ]
    if rows:
        show_table(rows, "<<<<", 3)
    say("Operators: " + (", ".join(f"{op}:{count}" for op, count in outline.operators.items()) or "none"))
    show("Unsupported:" if outline.unsupported else "Unsupported: nothing")
    for line in outline.unsupported:
        say(line, 2)


def _show_schedule(schedule: "Schedule") -> None:
    from clinfer.cli.tables import table_lines
    from clinfer.tools.inspect.ranges import range_text

    layers, rates = schedule.layers, schedule.assumed
    show("")
    say(f"Device: {schedule.device}; {schedule.mem}, {schedule.precision}")
    say(f"Shapes: {shapes_line(schedule.input_shapes)}")
    for number_of_plan, plan_range in enumerate(schedule.ranges, 1):
        if plan_range.sizes:
            title = f"Plan {number_of_plan}" if len(schedule.ranges) > 1 else "The plan"
            say(f"{title} serves " + ", ".join(map(range_text, plan_range.sizes)))
        if plan_range.conditions:
            shown = list(plan_range.conditions[:_MOST_CONDITIONS])
            if more := len(plan_range.conditions) - len(shown):
                shown.append(f"and {more} more, which --json gives")
            say("where " + "; ".join(shown), 2)
    say("On the host: " + (", ".join(schedule.host_nodes) or "nothing"))
    show("")
    rows = [["#", "Layer", "Shape", "Storage", "MFLOP", "MB", "Est. ms"]]
    for index, layer in enumerate(layers):
        costs = map(number, (layer.flops / 1e6, layer.output_bytes / 1e6, layer.estimated_ms))
        rows.append([str(index), layer.name, dimensions(layer.shape), layer.storage, *costs])
    header, *lines = table_lines(rows, "><<<>>>", 1)
    show(header)
    indent, plan = len(rows[-1][0]) + 4, 0 if layers and layers[-1].plan == 0 else -1
    for layer, line in zip(layers, lines):
        if layer.plan != plan:
            plan = layer.plan
            show(f"Plan {plan + 1} of {layers[-1].plan + 1}")
        show(line)
        say(f"{layer.kernel}, {layer.stored_type}: {' + '.join(layer.ops) or 'a copy of an output'}", indent)
        if len(layer.nodes) > 1:
            say("fuses " + ", ".join(layer.nodes[1:]), indent)
        if layer.note:
            say(layer.note, indent)
    show("")
    say(
        f"{len(layers)} layers, {sum(layer.launches for layer in layers)} launches, "
        f"{number(sum(layer.flops for layer in layers) / 1e9)} GFLOP. Device memory: "
        f"{size(schedule.weight_bytes)} of weights and {size(schedule.activation_bytes)} of activations."
    )
    say(
        f"Estimate, not a measurement: {number(sum(layer.estimated_ms for layer in layers))} ms, assuming "
        f"{rates.gflops_per_s:.0f} GFLOP/s, {rates.gb_per_s:.0f} GB/s and {rates.launch_ms} ms a launch. "
        "`clinfer bench --profile` measures."
    )


@options.with_session_flags(without=("power", "require_cache"))
def inspect(
    model: options.Model,
    inputs: options.Inputs = None,
    named: options.NamedInputs = None,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
) -> None:
    """Show a model's inputs, outputs and unsupported operators, and the layers that would run.

    Example: clinfer inspect resnet18 --mem image --dim batch=8
    """
    from clinfer.loader import load_graph
    from clinfer.tools.inputs.shapes import gather_feeds
    from clinfer.tools.inspect.inspection import describe_schedule, outline
    from clinfer.tools.shared.setup import Setup

    setup = Setup(model, **keywords)
    graph = load_graph(setup.source)
    summary = outline(graph)
    if not json:
        _show_outline(model, summary)
    schedule, failure = None, None
    if not summary.unsupported:
        try:
            feeds, notes, _ = gather_feeds(graph, inputs, named, shape, dim)
            tell_notes(notes)
            schedule = describe_schedule(setup, feeds)
        except ClinferError as error:
            failure = error
    if json:
        record = {"model": model, **asdict(summary), "runnable": schedule is not None}
        record |= asdict(schedule) if schedule else {"layers": []}
        show_json(record | {"problem": failure and str(failure)})
    elif schedule:
        _show_schedule(schedule)
    elif failure is None or isinstance(failure, UnsupportedError):
        say(
            f"The model cannot run: {failure}"
            if failure
            else "The model cannot run, so it has no layer list."
        )
    # To find that a model is unsupported is an answer; anything else that stopped the planning is an error.
    if failure and not isinstance(failure, UnsupportedError):
        raise failure
