"""The state folder. A checkpoint is at tenants/TENANT/RUN/KIND/NAME, and is itself a `peft` adapter."""

import contextlib
import hashlib
import json
import logging
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, PositiveFloat, PositiveInt
from safetensors import SafetensorError

from truestep.config import Section
from truestep.errors import RunFailed, UserError
from truestep.messages import shown
from truestep.runs import lock
from truestep.runs.fingerprints import model_fingerprint
from truestep.service.refusals import NotFound
from truestep.system import disk

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "truestep-checkpoint.json"
WEIGHTS = "adapter_model.safetensors"
PEFT_FILES = ("adapter_config.json", WEIGHTS)
KINDS = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}  # and the client's words

_HOUR, _TEN_YEARS = 3600, 3653 * 86400
_NAME = re.compile(r"\w[\w.=+-]{0,127}", re.ASCII)
_PATH = re.compile(rf"tinker://([0-9a-f]+:train:\d{{1,20}})/({'|'.join(KINDS)})/({_NAME.pattern})", re.ASCII)


class LoraSpec(Section):
    rank: PositiveInt
    alpha: PositiveFloat
    attention: bool
    mlp: bool
    unembedding: bool


class Manifest(Section):
    format: Literal[1] = 1
    shape: LoraSpec
    time: AwareDatetime
    expires_at: AwareDatetime | None = None
    user_metadata: dict[str, str] | None = None
    run_metadata: dict[str, str] | None = None  # the `user_metadata` that its training client was made with

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)


@dataclass(frozen=True)
class CheckpointPath:
    """Only `parse` makes one from a client's text, so none can point out of its tenant's folder."""

    run: str
    kind: str
    name: str

    @classmethod
    def parse(cls, path: str) -> "CheckpointPath":
        if not (match := _PATH.fullmatch(path)):
            raise UserError(
                f"{shown(path)} is not a checkpoint's path. Give the path that saving returned, such as "
                "tinker://RUN/weights/NAME."
            )
        return cls(*match.groups())

    @classmethod
    def named(cls, run: str, kind: str, name: str | None) -> "CheckpointPath":
        if not _NAME.fullmatch(name or ""):
            raise UserError(
                f"{shown(name)} cannot name a checkpoint. Use up to 128 ASCII letters, digits and the signs _ . = + - "
                "and begin with a letter or a digit."
            )
        return cls.parse(f"tinker://{run}/{kind}/{name}")

    def __str__(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"


@dataclass(frozen=True)
class StoredCheckpoint:
    address: CheckpointPath
    manifest: Manifest
    size: int


class CheckpointStore:
    """One tenant's checkpoints. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.owner = folder, folder.name
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def writing(self, address: CheckpointPath, manifest: Manifest, overwrite: bool) -> Iterator[Path]:
        """Yields an empty folder. Once this has ended, what was put there survives a kill or a power cut."""
        folder = self._folder_of(address)
        with self._lock, disk_errors_reported():
            self.delete_expired()
            if folder.exists() and not overwrite:
                remedy = "pass overwrite=True" if address.kind == "weights" else "delete that checkpoint first"
                raise UserError(f"{address} exists already, and is left as it is. Use another name, or {remedy}.")
            with disk.writing(folder):
                folder.parent.mkdir(parents=True, exist_ok=True)
            with disk.staged_folder(folder) as staging:
                yield staging
                (staging / MANIFEST).write_text(_text_of(manifest), encoding="utf-8")
            for parent in folder.parents[:5]:  # up to the state folder, as any of them may be new
                disk.sync(parent)

    @contextlib.contextmanager
    def reading(self, address: CheckpointPath) -> Iterator[tuple[Path, Manifest]]:
        with self._lock:
            yield self._folder_of(address), self.manifest(address)

    def manifest(self, address: CheckpointPath) -> Manifest:
        with self._lock:
            folder = self._folder_of(address)
            if not folder.is_dir() or (manifest := _read_manifest(folder, address)).expired:
                raise _missing(address)
            return manifest

    def checkpoints(self) -> list[StoredCheckpoint]:
        """The newest first."""
        found = []
        with self._lock:
            for address in self._addresses():
                with contextlib.suppress(UserError):  # one that is damaged must not hide the others
                    size = sum(file.stat().st_size for file in self._folder_of(address).rglob("*") if file.is_file())
                    found.append(StoredCheckpoint(address, self.manifest(address), size))
        return sorted(found, key=lambda listed: listed.manifest.time, reverse=True)

    def has_run(self, run: str) -> bool:
        return run.replace(":", "-") in {folder.name for folder in self._folder.glob("*")}

    def delete(self, address: CheckpointPath) -> None:
        with self._lock, disk_errors_reported():
            if not (folder := self._folder_of(address)).is_dir():
                raise _missing(address)
            disk.discard(folder)
            disk.sync(folder.parent)

    def set_expiry(self, address: CheckpointPath, expiry: datetime | None) -> None:
        with self.reading(address) as (folder, manifest), disk_errors_reported():
            disk.write_durably(folder / MANIFEST, _text_of(manifest.model_copy(update={"expires_at": expiry})))

    def delete_expired(self) -> None:
        with self._lock:
            for address in self._addresses():
                with contextlib.suppress(UserError):
                    if _read_manifest(self._folder_of(address), address).expired:
                        self.delete(address)

    def _addresses(self) -> list[CheckpointPath]:
        parts = (folder.parts[-3:] for folder in self._folder.glob("*/*/*"))
        paths = (f"tinker://{run.replace('-', ':')}/{kind}/{name}" for run, kind, name in parts)
        return [CheckpointPath.parse(path) for path in paths if _PATH.fullmatch(path)]

    def _folder_of(self, address: CheckpointPath) -> Path:
        return self._folder / address.run.replace(":", "-") / address.kind / address.name


class State:
    """Holds the folder's lock until it is closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder = folder.expanduser().resolve()
        self._record = folder / "service.json"
        self.scratch = folder / "snapshots"  # the unnamed ones, which end with their session
        self.servers = folder / "vllm"  # their logs, and adapters on their way to them
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not (folder / "tenants").is_dir() and any(path.name[0] != "." for path in folder.iterdir()):
                raise UserError(f"--state: {folder} holds other things. Give a new or empty folder.")
            try:
                self._lock = lock.acquire(folder)
            except UserError:
                raise UserError(f"--state: {folder} is in use. Stop that process, or give another folder.") from None
            (folder / "tenants").mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(f"--state: {folder} cannot be written: {error.strerror}. Give another folder.") from error

    def close(self) -> None:
        self._lock.release()

    def revision_of(self, model: str) -> str | None:
        """The commit that the stored adapters stand on."""
        earlier = self._read_record()
        return earlier.get("revision") if earlier and earlier["base_model"] == model else None

    def open_for(self, model: str, revision: str | None = None) -> None:
        """Refuses another model's folder, and tidies up after a kill."""
        record = {"format": FORMAT, "base_model": model, "fingerprint": model_fingerprint(model) or model}
        record["revision"], earlier = revision, self._read_record()
        has_moved = self.revision_of(model) not in (None, revision)
        differs = earlier and (earlier["fingerprint"] != record["fingerprint"] or has_moved)
        if earlier and differs and any(self._folder.glob("tenants/*/*/*/*")):
            raise UserError(
                f"--state: {self._folder} holds adapters for {earlier['base_model']} as it was then, and {model} "
                f"differs. Serve that model, or give a new folder. If the weights are the same, delete {self._record}."
            )
        with disk.writing(self._folder):
            for kind in self._folder.glob("tenants/*/*/*/"):
                disk.finish_replacing(kind)
                disk.remove_leftovers(kind)
            shutil.rmtree(self.scratch, ignore_errors=True)
            shutil.rmtree(self.servers / "weights", ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)
        disk.write_durably(self._record, json.dumps(record, indent=2) + "\n")

    def own_key(self) -> str:
        """It is kept, since checkpoints belong to the key that saved them."""
        file = self._folder / "key"
        if not file.exists():
            with disk.staged(file) as staging:
                staging.touch(mode=0o600)
                staging.write_text(f"tml-{secrets.token_urlsafe(32)}\n")
                disk.sync(staging)
        return file.read_text().strip()

    def store_for(self, key: str) -> CheckpointStore:
        store = CheckpointStore(self._folder / "tenants" / tenant_name(key))
        store.delete_expired()
        return store

    def _read_record(self) -> dict[str, Any] | None:
        if not self._record.exists():
            return None
        try:
            record = json.loads(self._record.read_bytes())
            if record["format"] > FORMAT:
                raise UserError(f"--state: {self._folder} was written by a newer truestep. Upgrade to it.")
            return {name: record[name] for name in ("base_model", "fingerprint")} | {"revision": record.get("revision")}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._record} is damaged ({error!r}). Delete it; the checkpoints stay.") from error


def lifetime(ttl_seconds: int | None) -> timedelta | None:
    if ttl_seconds is not None and not _HOUR <= ttl_seconds <= _TEN_YEARS:
        raise UserError(f"ttl_seconds is {ttl_seconds}. Keep it between an hour and ten years, or leave it out.")
    return None if ttl_seconds is None else timedelta(seconds=ttl_seconds)


def tenant_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


@contextlib.contextmanager
def disk_errors_reported() -> Iterator[None]:
    try:
        yield
    except RunFailed as error:
        logger.error(f"The state folder could not be written: {error.__cause__}")
        raise UserError(
            "The service's disk is full or failing. Earlier checkpoints are intact. Delete some, and try again."
        ) from error


@contextlib.contextmanager
def readable(subject: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, UserError) as error:
        raise UserError(f"{subject} is damaged, or does not fit this model. Use another checkpoint.") from error


def _missing(address: CheckpointPath) -> NotFound:
    return NotFound(f"There is no checkpoint {address}. `list_user_checkpoints` shows those of this key.")


def _text_of(manifest: Manifest) -> str:
    return manifest.model_dump_json(indent=2) + "\n"


def _read_manifest(folder: Path, address: CheckpointPath) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{address} is damaged, or is from a newer truestep. Use another checkpoint.") from error
