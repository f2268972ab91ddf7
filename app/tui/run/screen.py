"""The run screen of the app's own launch and of an attached one: what each may stop, restart and remedy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

from msgspec.structs import replace
from textual import work
from textual.binding import Binding, BindingType
from textual.dom import DOMNode

from tplocal.app.instance import control
from tplocal.app.instance.protocol import Status
from tplocal.app.tui.dialogs import Ask
from tplocal.app.tui.event_loop import in_background
from tplocal.app.tui.instance_call import Connect
from tplocal.app.tui.launches import Launches
from tplocal.app.tui.page import ShowSetup, command
from tplocal.app.tui.run.base_screen import RunScreen
from tplocal.core.errors import Fix
from tplocal.core.settings import as_flags


class OwnLaunchScreen(RunScreen):
    """Restarts and stops take effect before the next key is read, which may come in the same burst."""

    CAN_RELAUNCH = True
    INTRODUCTION = RunScreen.INTRODUCTION + (
        "\n\nFor a second model, press F2 and launch it. You are asked whether it replaces this one or runs beside it."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        command("f6", "fix", "", "Apply the remedy and relaunch"),
        # The footer shows a key's first enabled binding; the help and the palette show its last.
        command("f12", "restart", "Restart", "Launch the model again"),
        command("f12", "stop", "Stop", "Stop or restart the model, or cancel its launch"),
    ]

    def __init__(self, launches: Launches, relaunch: Callable[[Fix], None]) -> None:
        super().__init__(launches.connect, launches.connect_chat, launches.settings.model)
        self._launches = launches
        self._relaunch = relaunch

    def follow(self, connect: Connect, model: str) -> None:
        self.workers.cancel_group(self, "turn")
        if self._launches.beside:  # they may be another model's
            self._logs.clear()
        super().follow(connect, model)

    @work(exclusive=True, group="turn")
    async def choose_member(self, name: str) -> None:
        self._launches.server.send(control.Choose(name))
        self._turn_to(await in_background(self._launches.server.overview))

    def _launch_ended(self) -> None:
        self._fall_back()

    @work(exclusive=True, group="turn")
    async def _fall_back(self) -> None:
        """Turn to a model that still serves, and say why the one on the screen does not."""
        server, status = self._launches.server, self.status
        failure = status.failure
        if failure and failure.problem.code == "gone" and (death := await in_background(server.cause_of_death)):
            self._show(replace(status, failure=death, api_url="", members=(), pool=False))
            return
        server.send(control.FallBack())
        overview = await in_background(server.overview)
        if not overview.current:
            return
        if failure:
            cause = f"{failure.problem.message} {failure.problem.remedy}".strip()
            self._chat.note(f"{status.model} was not launched. {cause}", "red")
        else:
            self._chat.note(f"{status.model} was {'stopped' if status.pool else 'not launched'}.", "dim")
        self._turn_to(overview)

    def _turn_to(self, overview: control.Overview) -> None:
        self._launches.turn_to(overview)
        self._logs.clear()  # a new watch sends them from their start
        self.follow(self._launches.connect, self._launches.settings.model)

    @property
    def _fix(self) -> Fix:
        problems = [self.status.failure.problem] if self.status.failure else self.status.notices
        return next((problem.fix for problem in reversed(problems) if problem.fix), ())

    @staticmethod
    def _possible(status: Status) -> dict[str, bool]:
        return RunScreen._possible(status) | {"restart": status.ended, "stop": True}

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self._fix) if action == "fix" else super().check_action(action, parameters)

    def action_fix(self) -> None:
        """A model that serves is not ended by a slip from F5 or F7."""
        relaunch = partial(self._relaunch, self._fix)
        if self.status.state == "ready":
            self._confirm(f"Relaunch with {as_flags(self._fix)}? Replies under way end.", "Relaunch", relaunch)
        else:
            relaunch()

    def action_restart(self) -> None:
        question = f"Launch {self._launches.settings.model} again?"
        self.app.push_screen(Ask("Restart", question, "Restart"), self._answered)

    def action_stop(self) -> None:
        """Asks first, because loading a large model again takes minutes."""
        status, model = self.status, self._launches.settings.model
        if status.ended:
            self.action_restart()
            return
        consequence = "Replies under way end with it." if status.state == "ready" else ""
        others = "The other models run on." if status.pool else ""
        text = " ".join(filter(None, [f"Stop or restart {model}?", consequence, others]))
        self.app.push_screen(Ask("Stop", text, "Stop", "Restart"), self._answered)

    def _answered(self, answer: str | None) -> None:
        if answer == "Restart":
            self._relaunch(())
        elif answer == "Stop":
            self._launches.server.send(control.StopCurrent())
            if self.status.state not in ("ready", "asleep") and not self.status.pool:
                self.post_message(ShowSetup())


class AttachedScreen(RunScreen):
    CAN_RELAUNCH = False
    BINDINGS: ClassVar[list[BindingType]] = [
        command("f12", "stop", "Stop", "Stop the instance, or unload a pool's model"),
        command("ctrl+q", "app.quit", "Detach", "Detach, and leave the instance running"),
    ]

    def commands(self) -> Iterator[tuple[DOMNode, Binding]]:
        """Without those of the setup, which an attached app does not have."""
        for owner, binding in super().commands():
            if not binding.action.startswith("app.") or self.app.check_action(binding.action.removeprefix("app."), ()):
                yield owner, binding

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "stop" and self.status.pool:
            return self.status.may_have_ranks
        return super().check_action(action, parameters)

    def action_stop(self) -> None:
        name = self.status.name
        if self.status.pool:
            question = f"Unload {name}? Replies under way end with it. Its next request loads it again."
            self._confirm(question, "Unload", self._stop)
        else:
            self._confirm(f"Stop {name}? Its API ends with it. Ctrl+Q leaves it running.", "Stop", self._stop)
