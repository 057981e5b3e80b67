"""Many clients at once, not all of them well behaved."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tinker
from serving import WAIT, datum, draw, encoded, serving, snapshot, step, supervised, text
from tinker.proto import tinker_public_pb2 as pb


def test_sixteen_clients_lose_no_request_though_some_hang_up_and_some_send_bad_input(tiny_llama, tmp_path, caplog):
    keys, steps, together = [f"tml-{number}" for number in range(6)], 3, threading.Barrier(16)

    def hang_up(key, route, body, declared):
        with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as connection:
            head = f"POST /api/v1/{route} HTTP/1.1\r\nHost: x\r\nX-API-Key: {key}\r\nContent-Length: {declared}\r\n\r\n"
            connection.sendall(head.encode() + body)

    def flaky(key):
        """Every request is first cut short, then sent and abandoned, and then sent again."""
        model, losses = served.raw_model(key), []
        for number in range(steps):
            adam = {"model_id": model, "seq_id": 2 * number + 2, "adam_params": {"learning_rate": 1e-2}}
            backward, results = encoded(model, 2 * number + 1, supervised(number)), []
            for route, body in [("forward_backward", backward), ("optim_step", json.dumps(adam).encode())]:
                hang_up(key, route, body[:20], len(body))
                hang_up(key, route, body, len(body))
                reply = served.post(route, key, content=body)
                hang_up(
                    key,
                    "retrieve_future",
                    poll := json.dumps({"request_id": reply.json()["request_id"]}).encode(),
                    len(poll),
                )
                results.append(served.result(reply, key).content)
            losses.append(pb.ForwardBackwardOutput.FromString(results[0]).metrics["loss:sum"])
        return losses

    def steady(key, careless=False):
        trainer, losses = served.connect(key).create_lora_training_client(served.model, 4, 0).result(WAIT), []
        for number in range(steps):
            if careless:
                bad = datum(text(0), weights=[3e38] * (11 - number % 2))
                with pytest.raises((tinker.BadRequestError, tinker.RequestFailedError)):
                    trainer.forward_backward([*supervised(5), bad], "cross_entropy").result(WAIT)
            losses.append(step(trainer, supervised(number)).metrics["loss:sum"])
        return [*losses, draw(snapshot(trainer), text(0), 2)[0].logprobs]

    def client(number):
        together.wait(WAIT)
        key = keys[number % len(keys)]
        return flaky(key) if number % 4 == 0 else steady(key, careless=number % 4 == 1)

    with serving(tiny_llama, tmp_path, keys=keys) as served, ThreadPoolExecutor(16) as pool:
        alone = steady(keys[0])
        results = list(pool.map(client, range(16)))
    assert results == [alone[:steps] if number % 4 == 0 else alone for number in range(16)]
    assert not [record for record in caplog.records if record.exc_info]
