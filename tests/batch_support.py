"""A batch job of `mirgemm generate`, run in this process."""

from engine_support import read_lines

from mirgemm.batch.output import Output

SMALL = "--device", "cpu", "--kv-cache-tokens", 1024, "--max-tokens", 4, "--deterministic"


class Job:
    def __init__(self, command, model, input, output):
        self.command, self.model, self.input, self.output = command, model, input, output
        self.state, self.progress = (output.with_name(f"{output.name}.{end}") for end in ("state", "progress"))

    @property
    def arguments(self):
        return "generate", self.model, "--input", self.input, "--output", self.output, *SMALL

    def run(self, *options):
        """The results, if they are JSON Lines."""
        status, _, errors = self.command(*self.arguments, *options)
        assert status == 0, errors
        return read_lines(self.output) if self.output.suffix == ".jsonl" else None

    def run_until(self, monkeypatch, count, *options):
        """Ctrl-C comes after so many results. Gives the places of those that the run added."""
        add, places = Output.add, []

        def add_or_stop(output, result):
            if len(places) == count:
                raise KeyboardInterrupt
            add(output, result)
            places.append(result.place)

        with monkeypatch.context() as patch:
            patch.setattr(Output, "add", add_or_stop)
            status, _, errors = self.command(*self.arguments, *options)
        assert status in (0, 130), errors
        return places

    def assert_refused(self, message, *options):
        before = self.output.exists() and self.output.read_bytes()
        status, _, errors = self.command(*self.arguments, *options)
        assert status == 1 and message in errors, errors
        assert (self.output.exists() and self.output.read_bytes()) == before
