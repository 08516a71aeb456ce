"""The command line. Each command parses its arguments and calls one function of the Python API."""

import atexit
import gc
import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from rich.console import Console

import autorisk
lazy from autorisk.drift.results import DriftStatus
lazy from autorisk.evaluation.results import build_metric_tables

_INPUT_ERROR_EXIT_CODE = 2

app = typer.Typer(
    help="Risk scores, features and embeddings from event histories. Start with init, check, train and evaluate.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigArgument = Annotated[Path, typer.Argument(help="The YAML config.")]
OverridesArgument = Annotated[list[str] | None, typer.Argument(help="Config overrides, as key.path=value.")]
# Runs and outputs are strings, because `Path` would collapse the two slashes of a URL.
RunArgument = Annotated[str, typer.Argument(help="A run directory or a model directory.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", help="A config that names other data.")]
SourceOption = Annotated[
    list[str] | None, typer.Option("--source", metavar="NAME=PATH", help="Replaces a source's events. Repeatable.")
]
SamplesOption = Annotated[
    str | None, typer.Option("--samples", help="Replaces the samples. The columns must be the same.")
]
AsOfOption = Annotated[str | None, typer.Option(help="One observation date for all samples, such as 2024-07-01.")]
TargetListOption = Annotated[list[str] | None, typer.Option("--target", help="Repeatable. By default all targets.")]
NeighborCountOption = Annotated[int, typer.Option("-k", "--k", help="The number of users to list.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print a list with `user` and `similarity`.")]

SparkOption = Annotated[
    str | None, typer.Option(metavar="MASTER", help="Run on this Spark master; --out becomes a directory.")
]
TargetOption = Annotated[str | None, typer.Option(help="Required if the run has several targets.")]
MethodOption = Annotated[str, typer.Option(help="A method that `evaluate` lists.")]
BaseScoreOption = Annotated[float, typer.Option(help="The points at the base odds.")]
BaseOddsOption = Annotated[float, typer.Option(help="The good-to-bad odds at the base score.")]
AllowDriftOption = Annotated[
    bool, typer.Option("--allow-drift", help="Continue even if the data differs grossly from training.")
]
WordingOption = Annotated[Path | None, typer.Option(help="A YAML file with custom text for each reason code.")]
PdoOption = Annotated[float, typer.Option(help="Points to double the odds.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"autorisk {autorisk.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Parse the options that precede the command name."""


@app.command()
def init(
    files: Annotated[
        list[str], typer.Argument(help="Files, directories or databases with events, samples and lookups.")
    ],
    encoding: Annotated[str, typer.Option(help="The encoding of the text files.")] = "utf-8",
) -> None:
    """Print a commented config, inferred from the files."""
    sys.stdout.buffer.write(autorisk.init(files, encoding).encode())


@app.command()
def synth(
    directory: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    users: Annotated[int, typer.Option(help="The number of users. Each has about 180 events.")] = 2000,
    seed: int = 0,
) -> None:
    """Generate a synthetic lender. Writes transactions, app lists, SMS, loans and a config."""
    config = autorisk.synth(directory, users, seed)
    print(f"Wrote a synthetic lender of {users:,} users. Try: autorisk train {config} --out runs/synthetic")


@app.command()
def check(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    events: Annotated[bool, typer.Option("--events", help="Print the parsed events, as JSON Lines.")] = False,
    samples: Annotated[bool, typer.Option("--samples", help="Print the parsed samples, as JSON Lines.")] = False,
) -> None:
    """Read all the data and print a summary of it."""
    if events and samples:
        raise autorisk.InputError("--events and --samples: pass only one of them")
    if events or samples:
        read_records = autorisk.read_events if events else autorisk.read_samples
        sys.stdout.writelines(f"{json.dumps(record)}\n" for record in read_records(config, overrides or ()))
    else:
        Console().print(autorisk.check(config, overrides or ()))


@app.command()
def train(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    out: Annotated[str | None, typer.Option(help="The run directory. By default runs/CONFIG_NAME.")] = None,
    start_from: Annotated[str | None, typer.Option("--from", metavar="RUN", help="Warm-start from this run.")] = None,
    pretrained: Annotated[str | None, typer.Option(metavar="RUN", help="Use this run's network unchanged.")] = None,
) -> None:
    """Prepare the events, pretrain and save the model. The same command resumes an unfinished run."""
    run = autorisk.train(config, out, overrides or (), start_from=start_from, pretrained=pretrained)
    summary = run.summary
    if pretrained:
        message = f"Reused model {run.fingerprint}"
        seconds = summary["prepare_seconds"]
    elif run.is_trainable:
        message = f"Trained {summary['steps']:,} steps on {summary['events_seen']:,} events"
        seconds = summary["train_seconds"]
    else:
        message = "Prepared the text profile"
        seconds = summary["prepare_seconds"]
    print(f"{message} in {seconds:.0f} s. The model is in {run.model_directory}")


@app.command()
def embed(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="The Parquet file to write.")],
    config: ConfigOption = None,
    source: SourceOption = None,
    samples: SamplesOption = None,
    as_of: AsOfOption = None,
    precision: Annotated[str, typer.Option(help="fp32, or bf16: faster and less exact.")] = "fp32",
    target: Annotated[str | None, typer.Option(help="Use the model fine-tuned on this target.")] = None,
    allow_drift: AllowDriftOption = False,
    spark: SparkOption = None,
) -> None:
    """Write an embedding for each sample."""
    row_count = autorisk.embed(
        run,
        out,
        config,
        sources=_parse_sources(source),
        samples=samples,
        as_of=as_of,
        precision=precision,
        target=target,
        allow_drift=allow_drift,
        spark=spark,
    )
    print(f"Wrote {row_count:,} vectors to {out}")


@app.command()
def features(
    run_or_config: Annotated[str, typer.Argument(help="A run directory, a model directory or a YAML config.")],
    out: Annotated[str, typer.Option(help="The Parquet, CSV or Arrow file to write.")],
    dictionary: Annotated[str | None, typer.Option(help="Also write the data dictionary to this file.")] = None,
    config: ConfigOption = None,
    source: SourceOption = None,
    samples: SamplesOption = None,
    as_of: AsOfOption = None,
    spark: SparkOption = None,
) -> None:
    """Write the named aggregates of each sample. Needs no labels and no pretraining."""
    row_count = autorisk.write_features(
        run_or_config,
        out,
        config,
        sources=_parse_sources(source),
        samples=samples,
        as_of=as_of,
        dictionary=dictionary,
        spark=spark,
    )
    print(f"Wrote the features of {row_count:,} samples to {out}")


@app.command()
def finetune(
    run: RunArgument,
    target: TargetListOption = None,
    max_minutes: Annotated[float | None, typer.Option(help="The time limit for the entire command.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="The step limit for each model. Reproducible.")] = None,
) -> None:
    """Fine-tune the network on the labels. The pretrained model is not modified."""
    summary = autorisk.finetune(run, target or (), max_minutes=max_minutes, max_steps=max_steps)
    print(f"Fine-tuned on {', '.join(summary['targets'])} in {summary['seconds']:.0f} s. Next: autorisk evaluate {run}")


@app.command()
def evaluate(
    run: RunArgument,
    target: TargetListOption = None,
    few_shot: Annotated[bool, typer.Option("--few-shot", help="Also plot AUC against the number of labels.")] = False,
    report: Annotated[bool, typer.Option(help="Write report.html beside metrics.json.")] = True,
    trust: Annotated[
        list[str] | None,
        typer.Option(help="An input known at the observation date, which the leakage check accepts. Repeatable."),
    ] = None,
) -> None:
    """Compare the methods with your baseline on held-out rows. Writes metrics.json and report.html."""
    evaluation = autorisk.evaluate(run, target or (), few_shot=few_shot, report=report, trust=trust or ())
    print(evaluation.verdict)
    Console().print(*build_metric_tables(evaluation))
    print(f"Wrote {os.path.join(run, 'report.html' if report else 'metrics.json')}")


@app.command()
def score(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="The Parquet or CSV file to write.")],
    target: TargetOption = None,
    config: ConfigOption = None,
    source: SourceOption = None,
    samples: SamplesOption = None,
    as_of: AsOfOption = None,
    method: MethodOption = "best",
    refit: Annotated[bool, typer.Option("--refit", help="Refit the saved scorer on the current labels.")] = False,
    reasons: Annotated[int, typer.Option(help="The number of reasons for each score.")] = 0,
    wording: WordingOption = None,
    base_score: BaseScoreOption = 600,
    base_odds: BaseOddsOption = 50,
    pdo: PdoOption = 20,
    allow_drift: AllowDriftOption = False,
    spark: SparkOption = None,
) -> None:
    """Write a score for each sample. That is a probability and scorecard points, or a numeric target's value."""
    row_count = autorisk.score(
        run,
        target,
        out,
        config,
        sources=_parse_sources(source),
        samples=samples,
        as_of=as_of,
        method=method,
        refit=refit,
        reasons=reasons,
        wording=wording,
        scorecard=autorisk.Scorecard(base_score, base_odds, pdo),
        allow_drift=allow_drift,
        spark=spark,
    )
    print(f"Wrote {row_count:,} scores to {out}")


@app.command()
def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="A new or empty directory.")],
    target: TargetOption = None,
    method: MethodOption = "best",
) -> None:
    """Write a scorer as an MLflow model, with a wheel of autorisk and the requirements of its method."""
    requirements = autorisk.export(run, out, target, method)
    print(f"Wrote an MLflow model to {out}. It requires {', '.join(requirements)}")


@app.command()
def monitor(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="The directory for monitor.html and monitor.json.")],
    target: TargetOption = None,
    config: ConfigOption = None,
    source: SourceOption = None,
    samples: SamplesOption = None,
    method: MethodOption = "best",
) -> None:
    """Test inputs, scores and outcomes for drift by month. The exit status is 1 if there is an alert."""
    sources = _parse_sources(source)
    result = autorisk.monitor(run, out, config, sources=sources, samples=samples, target=target, method=method)
    print(f"{result.summary}\nWrote {os.path.join(out, 'monitor.html')}")
    raise typer.Exit(1 if result.status is DriftStatus.ALERT else 0)


@app.command()
def compare(
    champion: Annotated[str, typer.Argument(help="The run in production.")],
    challenger: Annotated[str, typer.Argument(help="The run that might replace it.")],
    target: TargetOption = None,
    config: ConfigOption = None,
    source: SourceOption = None,
    samples: SamplesOption = None,
    approval_rate: Annotated[float, typer.Option(help="The approved fraction, for the swap-set analysis.")] = 0.8,
    allow_drift: AllowDriftOption = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Compare a champion with a challenger. Both score the labelled rows that neither was fitted on."""
    comparison = autorisk.compare(
        champion,
        challenger,
        config,
        sources=_parse_sources(source),
        samples=samples,
        target=target,
        approval_rate=approval_rate,
        allow_drift=allow_drift,
    )
    _print_result(comparison, as_json)


@app.command()
def serve(
    run: RunArgument,
    host: Annotated[str, typer.Option(help="Any address other than loopback requires a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 selects a free port.")] = 8000,
    token: Annotated[str | None, typer.Option(help="The bearer token. AUTORISK_TOKEN keeps it out of `ps`.")] = None,
    target: Annotated[str | None, typer.Option(help="By default all; a request then names one.")] = None,
    method: MethodOption = "best",
    base_score: BaseScoreOption = 600,
    base_odds: BaseOddsOption = 50,
    pdo: PdoOption = 20,
    max_body_mb: Annotated[float, typer.Option(help="A larger request is rejected.")] = 16,
    wording: WordingOption = None,
    allow_drift: AllowDriftOption = False,
    workers: Annotated[int, typer.Option(help="The number of processes that compute responses.")] = 1,
    audit_log: Annotated[Path | None, typer.Option(help="Append one JSON line for each score to this file.")] = None,
    max_events: Annotated[int, typer.Option(help="A request with more events is rejected.")] = 500_000,
    max_queue: Annotated[int, typer.Option(help="The number of requests that may wait for each worker.")] = 32,
) -> None:
    """Serve scores and embeddings over HTTP."""
    autorisk.serve(
        run,
        host=host,
        port=port,
        token=token,
        target=target,
        method=method,
        scorecard=autorisk.Scorecard(base_score, base_odds, pdo),
        max_body_mb=max_body_mb,
        wording=wording,
        allow_drift=allow_drift,
        workers=workers,
        audit_log=audit_log,
        max_events=max_events,
        max_queue=max_queue,
    )


@app.command()
def similar(run: RunArgument, user: str, k: NeighborCountOption = 10, as_json: JsonOption = False) -> None:
    """Show the users most similar to one user, with their histories side by side."""
    _print_result(autorisk.similar(run, user, k=k), as_json)


@app.command()
def analogy(run: RunArgument, a: str, b: str, d: str, k: NeighborCountOption = 10, as_json: JsonOption = False) -> None:
    """Show the users nearest to A - B + D: who is to D as A is to B."""
    _print_result(autorisk.analogy(run, a, b, d, k=k), as_json)


def _parse_sources(arguments: list[str] | None) -> dict[str, str] | None:
    """Parse the NAME=PATH values of --source."""
    path_by_name: dict[str, str] = {}
    for argument in arguments or ():
        name, _, path = argument.partition("=")
        if not path or name in path_by_name:
            raise autorisk.InputError("--source: write NAME=PATH, once for each source; a PATH may be a glob")
        path_by_name[name] = path
    return path_by_name or None


def _print_result(result: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.as_json(), indent=1))
    else:
        Console().print(result)


def main() -> None:
    """Run the command line. An error that the user can correct is printed as one line, with exit code 2."""
    gc.set_threshold(100_000)  # importing torch allocates a million objects, none of which is garbage
    logger = logging.getLogger("autorisk")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    exit_code = 1

    def exit_without_teardown() -> None:
        """Skip the interpreter's teardown, which takes over a second once torch is imported."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)

    atexit.register(exit_without_teardown)  # handlers run in reverse order, so those of libraries run first
    exit_code = _run_app()
    sys.exit(exit_code)


def _run_app() -> int:
    """Run the command, and return its exit code."""
    try:
        app(prog_name="autorisk")
    except SystemExit as request:
        return int(request.code or 0)
    except autorisk.InputError as error:
        return _report_error(str(error))
    except OSError as error:
        has_details = error.filename and error.errno
        return _report_error(f"{error.filename}: {os.strerror(error.errno or 0)}" if has_details else str(error))
    return 0


def _report_error(message: str) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return _INPUT_ERROR_EXIT_CODE
