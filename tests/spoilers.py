"""Checks for the self-test's workers, which end badly in each way. They import nothing slow."""

import os
import time

from truestep.selftest.worker import Skipped

_errors = []


def device(setting):
    setting.facts.update(device="cpu", half="bf16")
    return "here"


def sound(_):
    assert not _errors
    return "fine"


def spoils(_):
    _errors.append(1)
    raise RuntimeError("an illegal memory access")


def crashes(_):
    os.abort()


def hangs(_):
    time.sleep(600)


def skips(_):
    raise Skipped("not here")
