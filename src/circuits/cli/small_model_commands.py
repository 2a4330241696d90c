"""Commands for models whose circuit is built, planted or seen to form."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import circuits
from circuits.cli import printed_results, session
from circuits.cli.options import Device, DeviceMap, Dtype, Json, Overwrite, Plot, Seed, Sequences
from circuits.errors import CircuitsError, one_line
from circuits.store import disk


def toy(
    vocab_size: Annotated[int, Option("--vocab-size", "--vocab", help="Tokens, of which one is the BOS.")] = 64,
    length: Annotated[int, Option(help="Tokens in the segment that repeats.")] = 24,
    sharpness: Annotated[float, Option(help="The score by which the wanted key leads.")] = 20.0,
    order: Annotated[int, Option(help="How many of the last tokens the circuit matches.")] = 1,
    bos: Annotated[bool, Option(help="Open each sequence with a BOS.")] = True,
    replacement: Annotated[bool, Option("--replacement", help="Draw tokens with replacement.")] = False,
    plot: Plot = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Run the hand-weighted two-layer circuit on 200 repeated sequences."""
    out = session.Outputs(overwrite, plot=plot)
    with session.working(out):
        result = circuits.handbuilt.run_toy(
            vocab_size=vocab_size,
            length=length,
            sharpness=sharpness,
            order=order,
            bos=bos,
            replacement=replacement,
            seed=seed,
        )
    session.finish(result, as_json, printed_results.toy, out, kinds=("accuracy", "sequence", "weights"))


def selftest(
    random: Annotated[
        int, Option(min=0, help="Also mark the verdict and `discover` on so many random models.", metavar="N")
    ] = 0,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Mark the probe against planted circuits and decoys, beside TransformerLens's head detector."""
    with session.working():
        result = circuits.selftest(seed=seed, random=random)
    session.finish(result, as_json, printed_results.selftest)


def train(
    output: Annotated[Path, Option("--output", "-o", help="The folder to save the model in.", metavar="FOLDER")],
    steps: Annotated[int, Option(min=1, help="Batches of 32 sequences.")] = 800,
    layers: Annotated[int, Option(help="One layer does not learn induction at this size.")] = 2,
    heads: Annotated[int, Option(help="Heads in each layer.")] = 1,
    period: Annotated[int | None, Option(help="Always repeat at this distance, which teaches a shortcut.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model, or a training.json or training.html, that is in the folder.")
    ] = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a small model, and watch its induction circuit form. Ctrl-C keeps what was trained."""
    out = session.Outputs(overwrite, plot=disk.make_folder(output) / "training.html")
    with session.working(out):
        result = circuits.train(
            output, steps=steps, layers=layers, heads=heads, period=period, seed=seed, overwrite=overwrite
        )
    session.finish(result, as_json, printed_results.training, out)
    if result.interrupted:
        raise Exit(130)


def survey(
    models: Annotated[list[str], Argument(help="Models or checkpoints.", metavar="MODEL[@REVISION]...")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Keep results, a table and a figure here; the same command resumes.",
            metavar="FOLDER",
        ),
    ] = None,
    scheduler: Annotated[str | None, Option(help="Run on the Dask cluster at this address.", metavar="ADDRESS")] = None,
    sequences: Sequences = 16,
    overwrite: Overwrite = False,
    revision: Annotated[str | None, Option(help="For the models that name none.")] = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Give scores and a verdict for many models or checkpoints."""
    names = [name if "@" in name or not revision else f"{name}@{revision}" for name in models]
    out = session.Outputs()
    if output:
        folder = disk.make_folder(output)
        out = session.Outputs(overwrite, csv=folder / "survey.csv", plot=folder / "survey.html")
    with session.working(out), _cluster(scheduler) as executor:
        result = circuits.run_survey(
            names,
            output,
            executor=executor,
            seed=seed,
            n_sequences=sequences,
            device=device,
            dtype=dtype,
            device_map=device_map,
        )
    session.finish(result, as_json, printed_results.survey, out)


@contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise CircuitsError("--scheduler needs Dask: install this package with its extra [dask]") from error
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError, TypeError) as error:
        raise CircuitsError(f"cannot reach a Dask scheduler at {address}: {one_line(error)}") from error
    with client:
        yield client.get_executor(pure=False)
