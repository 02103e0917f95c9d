"""`hanzo-engine run` as a person uses it, in a pseudo-terminal."""

import json
import os
import pty
import select
import shutil
import stat
import subprocess

from support import MODEL, PROGRAM, TESTS, eventually, run

UP = "\x1b[A"


class Terminal:
    def __init__(self, state, *flags):
        self.master, terminal = pty.openpty()
        command = [PROGRAM, "run", MODEL, "--max-tokens=2", "--temperature=0", *flags]
        variables = os.environ | {"XDG_STATE_HOME": str(state), "TERM": "xterm"}
        self.process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=variables)
        os.close(terminal)
        self.read_to_prompt()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)

    def read_to_prompt(self):
        """The line editor turns bracketed paste on just before it shows a prompt."""
        output = b""

        def has_prompt():
            nonlocal output
            if select.select([self.master], [], [], 0)[0]:
                output += os.read(self.master, 65536)
            _, is_editing, prompt = output.rpartition(b"\x1b[?2004h")
            return is_editing and (b"> " in prompt or b"... " in prompt)

        eventually(has_prompt)
        return output.decode()

    def enter(self, keys):
        os.write(self.master, (keys + "\r").encode())
        return self.read_to_prompt()

    def questions(self, file):
        self.enter(f" /save {file}")
        return [message["content"] for message in json.loads(file.read_text())["messages"] if message["role"] == "user"]


def test_several_lines_are_one_message_and_come_back_in_a_later_chat(tmp_path):
    with Terminal(tmp_path) as terminal:
        for line in ['"""one', "", '/quit"""']:
            assert "tokens/s" not in terminal.enter(line)
        terminal.enter("/stats")
        assert "answer: 2 tokens" in terminal.enter("\x1b[200~/clear\rpasted\x1b[201~")
        assert terminal.questions(tmp_path / "chat.json") == ["one\n\n/quit", "/clear\npasted"]
    history = tmp_path / "hanzo-engine/history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600 and "/save" not in history.read_text()

    with Terminal(tmp_path) as terminal:
        terminal.enter(UP)
        assert "is not a saved chat" in terminal.enter(f"/load {history}")
        assert terminal.questions(tmp_path / "later.json") == ["/clear\npasted"]
    with Terminal(tmp_path / "other", "--no-history") as terminal:
        terminal.enter("secret")
    assert not (tmp_path / "other").exists()


def test_a_saved_chat_of_version_1_loads_whole_however_it_was_saved_again(tmp_path):
    sample = TESTS / "samples/chat-v1.json"
    shutil.copy(sample, tmp_path / "my chat.json")
    (tmp_path / "notepad.json").write_text(sample.read_text(), encoding="utf-16", newline="\r\n")
    for name in ["my chat.json", "notepad.json"]:
        loaded = run(
            "run", MODEL, "--system=Ramble.", stdin=f"/load {tmp_path / name}\n/save {tmp_path / 'again.json'}"
        )
        assert (tmp_path / "again.json").read_text() == sample.read_text(), loaded.stderr

    for contents, words in [
        ({"version": 2, "messages": []}, "version 2"),
        ({"version": 1, "messages": [{}]}, "`role`"),
    ]:
        (tmp_path / "bad.json").write_text(json.dumps(contents))
        assert words in run("run", MODEL, stdin=f"/load {tmp_path / 'bad.json'}").stderr
    assert "ended inside a message" in run("run", MODEL, stdin='"""a').stderr
