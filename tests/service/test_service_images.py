"""Images in prompts and data, against the model's own processor and forward."""

import io
import pickle

import naive
import pytest
import tinker
import tiny_vision
import torch
from PIL import Image
from serving import (
    WAIT,
    assert_close,
    assert_is_gradient,
    gradient_through,
    logprobs_of,
    serving,
    snapshot,
    text,
    trained,
)

from truestep.data.vision import Vision
from truestep.models.config import PretrainedConfig
from truestep.records import Prompt
from truestep.service.images import Picture

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@pytest.fixture(scope="module", params=["qwen3_vl", "idefics3"])
def served(request, tmp_path_factory):
    model = tiny_vision.save_vision_model(tmp_path_factory.mktemp("model"), request.param, split_images=True)
    limits = ["service.max_sequence_tokens=128", "service.max_request_megabytes=1"]
    with serving(model, tmp_path_factory.mktemp("state"), *limits) as running:
        tokenizer = tiny_vision.make_vision_tokenizer(request.param)
        running.processor = Vision.load(PretrainedConfig(path=model), naive.load(model).config, tokenizer).processor
        yield running


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Conversation:
    """Of lists of ids and pictures, as the client sends it and as the model's own processor makes it."""

    def __init__(self, served, *parts):
        def processed(images):
            marks = [served.processor.image_token * len(images)]
            return served.processor(text=marks, images=[images], add_special_tokens=False, return_tensors="pt")

        chunks, self.ids = [], []
        for part in parts:
            ids = part if isinstance(part, list) else processed([part])["input_ids"][0].tolist()
            self.ids += ids
            chunks.append(
                tinker.types.EncodedTextChunk(tokens=ids)
                if isinstance(part, list)
                else tinker.types.ImageChunk(data=png(part), format="png", expected_tokens=len(ids))
            )
        self.given, outputs = tinker.ModelInput(chunks=chunks), processed([p for p in parts if not isinstance(p, list)])
        self.pixels = {name: value for name, value in outputs.items() if "pixel" in name or "grid" in name}
        self._banned = list(served.service.base.model.vocabulary.banned)

    def distributions(self, module, temperature=1.0):
        """[N, V]: row n is for the token after the n-th."""
        logits = naive.logits(module, Prompt(torch.tensor(self.ids[:1]), vision=self.pixels), [*self.ids[1:], 9])
        return (logits / temperature).index_fill(1, torch.tensor(self._banned), -torch.inf).log_softmax(1)


def test_samples_with_images_are_replayed_and_give_the_models_own_gradient(served):
    (trainer, module), pictures = trained(served), [tiny_vision.picture(40, 24, seed) for seed in (1, 2)]
    sampler, params = snapshot(trainer), tinker.SamplingParams(max_tokens=4, temperature=0.8, top_k=6, stop=[])
    data, misplaced, loss = [], [], 0
    for picture, other in (pictures, pictures[::-1]):
        prompt = Conversation(served, text(0, 3), picture, text(1, 2))
        for number, one in enumerate(sampler.sample(prompt.given, 2, params).result(WAIT).sequences):
            whole, wrong = (Conversation(served, text(0, 3), x, text(1, 2), one.tokens[:-1]) for x in (picture, other))
            rows = whole.distributions(module, 0.8)[-4:]
            expected = rows.masked_fill(rows < rows.topk(6).values[:, -1:], -torch.inf).log_softmax(1)[
                range(4), one.tokens
            ]
            assert_close(one.logprobs, expected)
            loss -= (number + 1) * expected.sum()
            zeros = [0] * (len(prompt.ids) - 1)
            inputs = {"target_tokens": one.tokens, "logprobs": one.logprobs, "advantages": [number + 1.0] * 4}
            data.append(tinker.Datum(whole.given, {name: zeros + values for name, values in inputs.items()}))
            misplaced.append(tinker.Datum(wrong.given, data[-1].loss_fn_inputs))
            before = whole.distributions(module)[: len(zeros), 0]
    output = trainer.forward_backward(data, "importance_sampling").result(WAIT)
    assert output.metrics["replayed_share:mean"] == 1 and output.metrics["logp_diff_abs_max:max"] < 2e-5
    assert_close(logprobs_of(output)[-1][:-4], before)
    assert_is_gradient(gradient_through(served, trainer, "rl"), module, loss)
    assert trainer.forward_backward(misplaced, "ppo").result(WAIT).metrics["replayed_share:mean"] == 0


def test_tokens_before_and_between_images_are_scored_and_trained(served):
    trainer, module = trained(served, seed=1)
    parts = text(0, 4), tiny_vision.picture(40, 24), text(1, 5), tiny_vision.picture(20, 44, 1)
    whole, ending = Conversation(served, *parts, text(2, 3)), Conversation(served, *parts)
    rows = whole.distributions(module)
    scores = snapshot(trainer).compute_logprobs(whole.given).result(WAIT)
    for place in (1, 3, len(whole.ids) - 3, len(whole.ids) - 1):
        assert_close(scores[place], rows[place - 1, whole.ids[place]])
    assert scores[0] is None and set(scores[4:6]) == {0}

    data, expected = [], []
    for one in (whole, ending):
        targets = text(3, len(one.ids))
        data.append(tinker.Datum(one.given, {"target_tokens": targets, "weights": [0.1] * len(targets)}))
        expected.append(rows[range(len(targets)), targets])
    assert_close(
        torch.cat(logprobs_of(trainer.forward_backward(data, "cross_entropy").result(WAIT))), torch.cat(expected)
    )
    assert_is_gradient(gradient_through(served, trainer, "sl"), module, -0.1 * torch.cat(expected).sum())


def test_images_keep_to_the_limits_and_wait_as_files(served):
    def image(data, tokens=None):
        return tinker.types.ImageChunk(data=data, format="png", expected_tokens=tokens)

    sampler, small = snapshot(trainer := served.trainer()), png(tiny_vision.picture(32, 32))
    word, plain = tinker.types.EncodedTextChunk(tokens=[9]), png(tiny_vision.picture(1, 1).resize((700, 700)))
    touching = [([image(small)] * 2, "two images touch")] if "Qwen" in type(served.processor).__name__ else []
    for chunks, message in [
        ([image(b"x")], "not in a known format"),
        ([image(small[:-200])], "cannot be read"),
        ([image(small, 3)], "image 0 becomes .* tokens, and its expected_tokens is 3"),
        ([image(plain)], "more than 1 MB once they are decoded"),
        ([image(small), word] * 40, "limit of 128 tokens"),
        ([tinker.types.ImageAssetPointerChunk(location="a.png", format="png", width=8, height=8)], "sent whole"),
        *touching,
    ]:
        with pytest.raises(tinker.APIStatusError, match=message):
            sampler.sample(tinker.ModelInput(chunks=chunks), 1, tinker.SamplingParams(max_tokens=1)).result(WAIT)
    noise = [Conversation(served, tiny_vision.picture(300, 300, seed)) for seed in range(4)]
    data = [tinker.Datum(x.given, {"target_tokens": [9] * len(x.ids), "weights": [1.0] * len(x.ids)}) for x in noise]
    with pytest.raises(tinker.APIStatusError, match="max_request_megabytes=2"):
        trainer.forward(data, "cross_entropy").result(WAIT)
    flat = [tinker.ModelInput(chunks=[image(png(Image.new("1", (570, 570 - n))), 1)]) for n in range(19)]
    with pytest.raises(tinker.APIStatusError, match="images come to more than 16 MB"):
        data = [tinker.Datum(one, {"target_tokens": [9], "weights": [1.0]}) for one in flat]
        trainer.forward(data, "cross_entropy").result(WAIT)
    pixels = served.service.bounds.images.read(
        [Picture(file := png(tiny_vision.picture(4, 4).resize((32, 32), 0)), None)]
    ).vision
    assert len(pickle.dumps(pixels)) < len(file) + 1500 < pixels["pixel_values"].nbytes
