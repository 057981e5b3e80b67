"""A judge: a model behind an OpenAI-compatible server, which scores completions by a rubric."""

import contextlib
import json
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from email.utils import parsedate_to_datetime
from multiprocessing import TimeoutError as NotYet
from multiprocessing.pool import ThreadPool
from urllib.parse import urlsplit

import httpx

from truestep.errors import UserError
from truestep.messages import summary
from truestep.rewards.config import JudgeConfig
from truestep.rewards.records import Sample
from truestep.rewards.results import Answer, Failure, Outcome
from truestep.rewards.verdicts import messages_for, read_score
from truestep.system.signals import LONGEST_WAIT_SECONDS

logger = logging.getLogger(__name__)

_PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try, where the server names none
_LONGEST_PAUSE, _WORTH_A_WARNING = 600, 5
_MOST_REFUSALS_FOR_LOAD = 30  # of one request
_PASSING = (408, 409, 425, 429)  # and all from 500 on
_SHOWN_CHARACTERS = 300
_KEPT_CHARACTERS = 4000
_ROUTE = "/chat/completions"


class Judge:
    def __init__(self, config: JudgeConfig, ranks: int) -> None:
        self._config, self._threads = config, max(1, config.concurrency // ranks)
        parts = urlsplit(config.judge)
        self._url = parts._replace(path=(parts.path.rstrip("/").removesuffix(_ROUTE) or "/v1") + _ROUTE).geturl()
        self._is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise UserError(f"{config.api_key_env} holds characters that no key has. Set it to the key alone.")
        self._not_before = 0.0  # a server that asks one request to wait means all of them

    def describe(self) -> str:
        key = (
            f"the key in {self._config.api_key_env}"
            if self._key
            else f"no key, as {self._config.api_key_env} is not set"
        )
        return f"{self._config.model} at {self._url}, with {key}"

    def score(self, samples: Sequence[Sample]) -> Generator[tuple[int, Outcome], None, None]:
        """Equal samples are asked about once, and so get equal scores."""
        asking: dict[str, list[int]] = defaultdict(list)
        for index, sample in enumerate(samples):
            asking[self._body(sample)].append(index)
        if not asking:
            return
        ended, is_down = threading.Event(), threading.Event()
        client = httpx.Client(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=self._config.timeout,
            limits=httpx.Limits(max_connections=None),
            trust_env=not self._is_local,
        )
        # Its threads, unlike those of `concurrent.futures`, do not hold up the end of a run that was stopped.
        with client, ThreadPool(min(self._threads, len(asking))) as pool, contextlib.ExitStack() as leaving:
            leaving.callback(ended.set)
            answers = pool.imap_unordered(lambda body: (body, self._ask(client, body, ended, is_down)), list(asking))
            while asking:
                with contextlib.suppress(NotYet):
                    body, outcome = answers.next(LONGEST_WAIT_SECONDS)
                    yield from ((index, outcome) for index in asking.pop(body))

    def _body(self, sample: Sample) -> str:
        config = self._config
        fields = {"model": config.model, "messages": messages_for(config, sample), "temperature": 0} | config.kwargs
        return json.dumps({name: value for name, value in fields.items() if value is not None})

    def _ask(self, client: httpx.Client, body: str, ended: threading.Event, is_down: threading.Event) -> Outcome:
        """Once a request has used up its tries, the others get one each, until one of them is answered."""
        pauses, cause = iter(_PAUSES), "the step ended"
        for _ in range(_MOST_REFUSALS_FOR_LOAD):
            while (left := self._not_before - time.monotonic()) > 0 and not ended.wait(left):
                pass
            if ended.is_set():
                break
            try:
                reply = client.post(self._url, content=body)
            except httpx.HTTPError as error:
                cause, asked = summary(error), None
            else:
                if reply.status_code not in _PASSING and not reply.is_server_error:
                    is_down.clear()
                    return self._read(reply)
                cause, asked = self._status(reply), _retry_after(reply)
            if asked is not None and asked > _LONGEST_PAUSE:
                cause += f", and is asked to wait {asked:,.0f} s"
            if is_down.is_set() or (asked or 0) > _LONGEST_PAUSE:
                break
            if asked is not None:
                if time.monotonic() + asked > max(self._not_before, time.monotonic()) + _WORTH_A_WARNING:
                    logger.warning(f"The judge at {self._url} asks for a pause of {asked:,.0f} s, which is kept.")
                self._not_before = max(self._not_before, time.monotonic() + asked)
            elif (pause := next(pauses, None)) is None or ended.wait(pause):
                break
        is_down.set()
        return Failure("no answer", f"got no answer from {self._url} ({self._without_key(cause)})")

    def _read(self, reply: httpx.Response) -> Outcome:
        if reply.status_code in (400, 413, 422):  # which one sample's length or content can cause
            return Failure("no answer", f"was refused by {self._url} ({self._status(reply)})")
        if not reply.is_success:
            what = (
                f"the key in {self._config.api_key_env}" if reply.status_code in (401, 403) else "the URL and `model`"
            )
            return Failure("misuse", f"was refused by {self._url} ({self._status(reply)}). Check {what}")
        try:
            choice = reply.json()["choices"][0]
            text, is_cut = (
                self._without_key((choice["message"]["content"] or "").strip()),
                choice.get("finish_reason") == "length",
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return Failure("unreadable", f"got no chat completion from {self._url} ({self._status(reply)})")
        if is_cut:
            return Failure("unreadable", "got a reply that was cut off. Raise max_tokens under its kwargs")
        if (score := read_score(text)) is None:
            return Failure("unreadable", f"found no score in the reply {text[-_SHOWN_CHARACTERS:]!r}")
        if (scale := self._config.scale) and not scale[0] <= score <= scale[1]:
            return Failure("unreadable", f"got the score {score:g}, which is outside its scale")
        return Answer([score], [{"feedback": text[-_KEPT_CHARACTERS:]}], [])

    def _status(self, reply: httpx.Response) -> str:
        """What a server says of a wrong key often shows a part of it."""
        said = "" if reply.status_code in (401, 403) else " ".join(self._without_key(reply.text).split())
        return f"status {reply.status_code}: {said[:_SHOWN_CHARACTERS]}".removesuffix(": ")

    def _without_key(self, text: str) -> str:
        """A stand-in such as `EMPTY` or `1` is no secret, and may well be part of a verdict."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _retry_after(reply: httpx.Response) -> float | None:
    """In seconds. The header gives those, or a date."""
    value = reply.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return None
