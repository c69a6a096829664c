"""A Dockerfile's RUN as a `run` step."""

import posixpath
import re

from imgbuild import shell
from imgbuild.init.draft import CLOSE, EXPRESSION, OPEN, Harmless, Translation
from imgbuild.init.instructions import HEREDOC, Instruction

SH = ("/bin/sh", "-c")
# One chain of commands, which means the same to `sh -c` and to a step's `bash -e`.
SAME_IN_BASH = re.compile(r"""(?:[\w ./=:,+@*"'$<>-]|&&)+""", re.ASCII)
SAME_SECRET = re.compile(r"type=secret,id=([\w.-]+)(,(required(=\w+)?|(target|dst)=/run/secrets/\1))*")
MOUNTS = {
    "cache": "a cache mount is left out, so what the step puts there stays in the image",
    "secret": "pass the secret with `imgbuild build --secret`; it appears in /run/secrets",
}


def run_steps(instruction: Instruction, stage_shell: tuple[str, ...], arguments: dict[str, str]) -> Translation:
    """Translate a RUN. `arguments` are the ARGs that it sees as environment variables."""
    for name, value in instruction.flags:
        kind = re.search(r"type=(\w+)", value) if name == "mount" else None
        remark = MOUNTS.get(kind[1] if kind else "", f"--{name}={value} is left out: steps have no such option")
        yield Harmless(remark) if name == "mount" and SAME_SECRET.fullmatch(value) else remark
    script, words = instruction.text, instruction.exec_form
    interpreter = stage_shell if words is None else SH
    if words is not None:
        script = shell.join(words)
    elif instruction.heredocs and HEREDOC.fullmatch(script):
        script, end = instruction.heredocs[0].text, instruction.heredocs[0].name
        if shebang := re.match(r"#!\s*(.*)\n", script):
            script = f"exec {shebang[1]} /dev/fd/3 3<<'{end}'\n{script}{end}"
    else:
        script += "".join(f"\n{heredoc.text.removesuffix(chr(10))}\n{heredoc.name}" for heredoc in instruction.heredocs)
    plain = words is not None or (interpreter == SH and SAME_IN_BASH.fullmatch(script) and "echo -" not in script)
    if arguments:
        quoted = (EXPRESSION.sub(rf"{OPEN}\1 | quote{CLOSE}", value) or "''" for value in arguments.values())
        exports = " ".join(f"{name}={value}" for name, value in zip(arguments, quoted, strict=True))
        if re.fullmatch(r"(ba|da|a|z)?sh", posixpath.basename(interpreter[0])):
            script = f"export {exports}\n{script}"
        else:
            script, plain = f"export {exports}\nexec {shell.join([*interpreter, script])}", True
    yield {"run": script} | ({} if plain else {"shell": interpreter})
