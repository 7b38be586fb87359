"""Usage: shoal predict RUN data.path=FILES out=FILE.csv [key=value ...]

Writes a row for each input, with what the run's model makes of it, on one device.

  after data=image_folder    FILES are images; a row has the file, its label and the probability
  after data=labelled_text   FILES have texts; a row has the same, or the text and its score
  after data=chat            FILES are conversations; a row has the last question, an answer,
                             and which of those two was cut off, if any
  after data=preferences     the same; or from a reward model, each answer and its score
  after data=text_pairs      FILES have sources; a row has the answer, or the vector

  part=NAME                  a submodule of your own module
  data.field=NAME            where the texts are, if not where they were in training
  data.prefix=TEXT           likewise, what goes before each source
  data.batch_size=32         of all but answers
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
from shoal.trainer.checkpoints import catalog
from shoal.trainer.commands.options import SamplingOptions, parse_options
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.sweeps.tables import escape_formula
from shoal.trainer.system.files import partial_file
from shoal.trainer.system.output import printing_notices

Inputs = Iterable[tuple[str, Any]]  # each one's name, and a tensor, a dict of them, or a `Prompt`


class PredictOptions(SamplingOptions):
    path: Annotated[str, Field(alias="data.path")] = ""
    encoding: Annotated[str | None, Field(alias="data.encoding")] = None
    strict: Annotated[bool, Field(alias="data.strict")] = True
    field: Annotated[str | None, Field(alias="data.field")] = None
    source_field: Annotated[str | None, Field(alias="data.source_field")] = None
    prefix: Annotated[str, Field(alias="data.prefix")] = ""
    batch_size: Annotated[int, Field(alias="data.batch_size", ge=1)] = 32
    out: str = "predictions.csv"
    temperature: Annotated[float, Field(ge=0)] = 0.0


def _inputs(read: Any, checkpoint: Checkpoint, options: PredictOptions, model: Any) -> Inputs:
    from shoal.trainer.commands import run_data

    own = {
        "path",
        "encoding",
        "strict",
        "field",
        "source_field",
        "prefix",
    } & options.model_fields_set
    offered = {name: getattr(options, name) for name in own}
    offered["generates"] = getattr(model, "can_generate", lambda: not hasattr(model, "embed"))()
    offered["was_chat"] = run_data.was_chat(checkpoint)
    inputs: Inputs = run_data.with_arguments(read, checkpoint, **offered)()
    return inputs


def _answers(
    model: Any, inputs: Inputs, checkpoint: Checkpoint, options: PredictOptions
) -> Iterator[list[Any]]:
    from shoal.trainer.commands.sampling import continuation
    from shoal.trainer.data.reading import notify

    yield ["input", "answer", "cut_off"]
    counts = Counter[str]()
    for name, prompt in inputs:
        text, *are_cut = continuation(model, prompt, checkpoint, options, is_answer=True)
        counts.update(cut := list(itertools.compress(("answer", "input"), are_cut)))
        yield [name, text, " and ".join(cut)]
    if counts["answer"]:
        notify(f"Cut off at max_tokens={options.max_tokens}: {plural(counts['answer'], 'answer')}.")
    if counts["input"]:
        notify(f"Cut off, to fit the model: {plural(counts['input'], 'input')}.")


def _rows(checkpoint: Checkpoint, options: PredictOptions, run: str) -> Iterator[list[Any]]:
    from shoal.trainer.commands import parts, run_data, scoring
    from shoal.trainer.commands.sampling import language_model_in
    from shoal.trainer.data.tokenizer import Prompt

    if (
        read := run_data.attribute_of(checkpoint, "for_predicting", options.trust_checkpoint)
    ) is None:
        raise ShoalError(
            f"The run's data, {checkpoint.metadata.config['data']['_target_']}, has no way to read "
            "unlabelled files, as data=image_folder and data=chat have.\nTry shoal generate or "
            "shoal export, or give that target an attribute for_predicting."
        )
    model = parts.load_for_inference(checkpoint, options)
    inputs = iter(_inputs(read, checkpoint, options, model))
    if (first := next(inputs, None)) is None:
        raise ShoalError(f"data.path={options.path} has no inputs.\nName files that have some.")
    inputs = itertools.chain([first], inputs)
    if isinstance(first[1], Prompt):
        return _answers(language_model_in(model, run), inputs, checkpoint, options)
    return scoring.rows(model, inputs, checkpoint.metadata, options.batch_size)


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
            for row in _rows(checkpoint, options, args[0]):
                csv.writer(file).writerow(map(escape_formula, row))
                count += 1
    except FileExistsError:
        raise ShoalError(
            f"{target} has appeared, and is not overwritten.\nTry another out."
        ) from None
    except OSError as error:
        raise ShoalError(f"Cannot write {target}: {error.strerror}.\nTry another out.") from None
    print(f"Wrote {plural(count, 'prediction')} to {target}")
