"""Running a command in the copy, and measuring it from inside the sandbox."""

import re
import shutil
import sys
import time
from pathlib import Path
from shlex import quote

from quire.core.process import Launch, Runner, ShellUse
from quire.core.records import Record
from quire.project.compare.plan import ComparisonPlan, ShellStep
from quire.workspace.capture import OutputCapture

CLOCK_STEP = 0.001
"""The resolution of bash's `time`, in seconds."""

# Variables that lead into the user's tree are led into the copy. The two that are unset would have
# both sides share what they compile, and one TMPDIR what they compute. A process keeps the usage of
# its children through `exec`, and one that Python had started would count Python's memory as its
# own.
_SCRIPT = """\
{modules}
__root={root} __copy={copy}
for __name in $(compgen -e); do
  __value=${{!__name}}:
  [[ $__name == HOME || $__value != *"$__root"[/:]* ]] && continue
  __value=${{__value//"$__root/"/"$__copy/"}}
  __value=${{__value//"$__root:"/"$__copy:"}}
  export "$__name=${{__value%:}}"
done
unset PYTHONPYCACHEPREFIX CARGO_TARGET_DIR
export QUIRE_COMPARE_ROOT=$__root QUIRE_COMPARE_COPY=$__copy
export PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}}
export TMPDIR={temporary}
rm -rf "$TMPDIR"; mkdir -p "$TMPDIR"
TIMEFORMAT=%3R
set -o pipefail
{{ time {{ ( eval {command} ) </dev/null {redirect} 2>&3 3>&-; }}; }} 3>&2 2>{measures}
__status=$?
echo "status $__status" >>{measures}
exec {python} -I -S -c {peak} >>{measures} 2>/dev/null
"""
_PEAK = "import resource as r; print('peak', r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
_MEASURES = re.compile(r"(\d+)[.,](\d{3})\nstatus (\d+)\n(?:peak (\d+)\n)?\Z")
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024


class Measurement(Record, frozen=True):
    """How a command ended. Its `status` is None after a timeout, and `started` is a Unix time."""

    status: int | None
    log: str
    started: float
    seconds: float = 0
    peak_bytes: int | None = None


class CopyShell:
    """Runs the plan's commands in whichever copy has its turn."""

    def __init__(
        self, plan: ComparisonPlan, copy: Path, held: Path, runner: Runner, timeout: float | None
    ) -> None:
        """Set up the shell. `held` is a folder that the commands can read but not write."""
        self.printed = copy.parent / ".quire-stdout"
        self._measures = copy.parent / ".quire-measures"
        self._plan = plan
        self._copy = copy
        self.runner = runner
        self._timeout = timeout
        self._site = held / "site"
        self._site.mkdir()
        shutil.copy(Path(__file__).with_name("python_site") / "sitecustomize.py", self._site)

    async def run(self, step: ShellStep, *, keeps_stdout: bool) -> Measurement:
        """Run a step. With `keeps_stdout`, what it prints goes to the file `printed`."""
        root, copy = self._plan.root, self._copy
        folder = copy / step.folder.relative_to(root)
        in_tree = (
            rf"(?<![\w./-]){re.escape(str(root))}(?![\w.-])|(?<=-[IL]){re.escape(str(root))}\b"
        )
        script = _SCRIPT.format(
            modules=f"{self._plan.modules} || exit" if self._plan.modules else "",
            root=quote(str(root)),
            copy=quote(str(copy)),
            temporary=quote(str(copy.parent / ".quire-tmp")),
            site=quote(str(self._site)),
            command=quote(re.sub(in_tree, lambda _: str(copy), step.command)),
            redirect=f">{quote(str(self.printed))}" if keeps_stdout else "",
            measures=quote(str(self._measures)),
            python=quote(sys.executable),
            peak=quote(_PEAK),
        )
        for path in (self.printed, self._measures):
            path.unlink(missing_ok=True)
        enter = f"mkdir -p {quote(str(folder))} && cd {quote(str(folder))} || exit\n"
        argv = "bash", "-c", enter + script
        launch = Launch(argv, copy, self._timeout, shell=ShellUse(is_check=True))
        log, started = OutputCapture(), time.time()
        try:
            status = await self.runner.run(launch, log)
        except TimeoutError:
            return Measurement(None, log.text, started)
        if not (found := _MEASURES.search(read_end(self._measures))):
            return Measurement(status or 1, log.text, started)
        seconds = max(float(f"{found[1]}.{found[2]}"), CLOCK_STEP / 2)
        peak = int(found[4]) * _PEAK_UNIT if found[4] else None
        return Measurement(int(found[3]), log.text, started, seconds, peak)


def read_end(path: Path, size: int = 4096) -> str:
    """Return the end of a file that a command made, or "" if it left a link or nothing there."""
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        text = file.read().decode(errors="replace")
    return text.partition("\n")[2] if path.stat().st_size > size else text
