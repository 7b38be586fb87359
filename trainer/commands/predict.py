"""Usage: shoal predict RUN data.path=FILES out=FILE.csv [key=value ...]

Writes a row for each input, with what the run's model makes of it, on one device.

  after data=image_folder   FILES are images; a row has the file, its label and the probability
  after data=chat           FILES are conversations; a row has the last question, an answer,
                            and which of those two was cut off, if any

  data.batch_size=32        of images
  max_tokens=200 temperature=0 top_k=50 seed=0   of answers, as for shoal generate

FILES is a file, a folder or a quoted glob.
RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
"""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from shoal.strategies.errors import ShoalError, plural
from shoal.trainer.checkpoints import catalog, trust
from shoal.trainer.commands.options import SamplingOptions, parse_options
from shoal.trainer.config.components import locate, parameters_of
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.sweeps.tables import escape_formula
from shoal.trainer.system.files import partial_file
from shoal.trainer.system.output import printing_notices

Inputs = Iterable[tuple[str, Any]]  # each one's name, and a tensor, a dict of them, or a `Prompt`


class PredictOptions(SamplingOptions):
    path: Annotated[str, Field(alias="data.path")] = ""
    encoding: Annotated[str | None, Field(alias="data.encoding")] = None
    strict: Annotated[bool, Field(alias="data.strict")] = True
    batch_size: Annotated[int, Field(alias="data.batch_size", ge=1)] = 32
    out: str = "predictions.csv"
    temperature: Annotated[float, Field(ge=0)] = 0.0


def _inputs(checkpoint: Checkpoint, options: PredictOptions) -> Inputs:
    from shoal.trainer.checkpoints import assets

    node = checkpoint.metadata.config["data"]
    if not options.trust_checkpoint:
        trust.check({"data": node}, checkpoint)
    if (read := getattr(locate(node["_target_"], "data"), "for_predicting", None)) is None:
        raise ShoalError(
            f"The run's data, {node['_target_']}, has no way to read unlabelled files, as "
            "data=image_folder and data=chat have.\nTry shoal generate or shoal export, or give "
            "that target an attribute for_predicting."
        )
    offered = node | assets.data_arguments(node, checkpoint) | {"path": options.path}
    offered |= {"encoding": options.encoding} if options.encoding else {}
    offered |= {"strict": options.strict} if "strict" in options.model_fields_set else {}
    inputs: Inputs = read(
        **{name: offered[name] for name in parameters_of(read) if name in offered}
    )
    return inputs


def _batches(inputs: Inputs, size: int) -> Iterator[list[tuple[str, Any]]]:
    """Groups neighbours of the same shapes, so that none needs padding."""
    from shoal.strategies.containers import tensors_in

    for _, alike in itertools.groupby(inputs, lambda pair: [t.shape for t in tensors_in(pair[1])]):
        while batch := list(itertools.islice(alike, size)):
            yield batch


def _scored(
    model: Any, inputs: Inputs, classes: list[str] | None, size: int
) -> Iterator[list[Any]]:
    """Yields the header and the rows. Without classes, a row has all of the model's outputs."""
    import torch
    from torch.utils.data import default_collate

    from shoal.strategies.compat import tree_map
    from shoal.strategies.lightning.module_contract import call_model
    from shoal.trainer.outputs import predictions_in

    def placed(x: torch.Tensor) -> torch.Tensor:
        return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)

    weight, header = next(model.parameters()), None
    for batch in _batches(inputs, size):
        try:
            with torch.inference_mode():
                x = tree_map(placed, default_collate([input for _, input in batch]))
                if isinstance(x, dict) and len(x) == 1:  # as in training
                    [x] = x.values()
                x = tuple(x) if isinstance(x, list) else x
                output = predictions_in(call_model(model, x))
        except (TypeError, NotImplementedError, AttributeError) as error:
            raise ShoalError(
                f"{type(model).__name__} cannot be called on the input {batch[0][0]}: {error}\n"
                "Give it a forward method that takes what for_predicting yields."
            ) from error
        output = output.reshape(len(batch), -1).double().cpu()
        if header is not None and not classes and len(header) != 1 + output.shape[1]:
            raise ShoalError(
                f"The output for {batch[0][0]} has another size than those before it.\n"
                "Pad the inputs to one length in for_predicting."
            )
        if header is None:
            values = [f"output_{i}" for i in range(output.shape[1])]
            yield (header := ["input", *(["label", "probability"] if classes else values)])
        for (name, _), row in zip(batch, output, strict=True):
            label = int(row.argmax())
            if classes:
                yield [
                    name,
                    classes[label] if classes[label:] else label,
                    f"{row.softmax(0)[label]:.6g}",
                ]
            else:
                yield [name, *row.tolist()]


def _rows(checkpoint: Checkpoint, options: PredictOptions) -> Iterator[list[Any]]:
    from shoal.trainer.commands.sampling import continuation, language_model_in
    from shoal.trainer.commands.saved_model import load_for_inference
    from shoal.trainer.data.reading import notify
    from shoal.trainer.data.tokenizer import Prompt

    inputs = iter(_inputs(checkpoint, options))
    if (first := next(inputs, None)) is None:
        raise ShoalError(f"data.path={options.path} has no inputs.\nName files that have some.")
    model, inputs = (
        load_for_inference(checkpoint, options),
        itertools.chain([first], inputs),
    )
    if not isinstance(first[1], Prompt):
        yield from _scored(model, inputs, checkpoint.metadata.classes, options.batch_size)
        return
    yield ["input", "answer", "cut_off"]
    model, counts = language_model_in(model), Counter[str]()
    for name, prompt in inputs:
        text, *are_cut = continuation(model, prompt, checkpoint, options, is_answer=True)
        counts.update(cut := list(itertools.compress(("answer", "input"), are_cut)))
        yield [name, text, " and ".join(cut)]
    if counts["answer"]:
        notify(f"Cut off at max_tokens={options.max_tokens}: {plural(counts['answer'], 'answer')}.")
    if counts["input"]:
        notify(f"Cut off at the start, to fit the model: {plural(counts['input'], 'input')}.")


def main(args: Sequence[str]) -> None:
    options = parse_options(PredictOptions, args[1:])
    if not options.path:
        raise ShoalError("shoal predict needs the inputs.\nAdd data.path=FILES.")
    if (target := Path(options.out).expanduser()).exists():
        raise ShoalError(
            f"{target} exists, and is not overwritten.\nRemove it, or try another out."
        )
    if target.suffix.lower() != ".csv":
        raise ShoalError(f"shoal predict writes CSV.\nTry out={target.with_suffix('.csv')}.")
    checkpoint, count = catalog.find(args[0]), -1
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            printing_notices(),
            partial_file(target, is_new=True) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            for row in _rows(checkpoint, options):
                csv.writer(file).writerow(map(escape_formula, row))
                count += 1
    except FileExistsError:
        raise ShoalError(
            f"{target} has appeared, and is not overwritten.\nTry another out."
        ) from None
    except OSError as error:
        raise ShoalError(f"Cannot write {target}: {error.strerror}.\nTry another out.") from None
    print(f"Wrote {plural(count, 'prediction')} to {target}")
