import json
import random
import shutil
from pathlib import Path

import pytest
import tiny_vision
import torch
import transformers
from tiny import BOS, CHATML, END_OF_TEXT, EOS, make_tokenizer
from tiny_vision import picture, save_vision_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from truestep.data.config import DataConfig
from truestep.data.lengths import Lengths, drop_overlong
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig

OPEN_USER, OPEN_ASSISTANT, END = "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>"
HI = f"{OPEN_USER}Hi{END}\n{OPEN_ASSISTANT}"
OPENS_THINKING = CHATML + "{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}"
# As Qwen3 with thinking off: the opening and the last turn have an empty thought, and past turns have none.
EMPTY_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def rows_of(*records):
    return load_data(DataConfig(), 0, records).train


def row(**columns):
    return rows_of(columns)[0]


@pytest.fixture
def text_renderer(tmp_path_factory):
    def load(tokenizer=None, template_from=None, **data):
        folder = tmp_path_factory.mktemp("tokenizer")
        transformers.LlamaConfig().save_pretrained(folder)
        (tokenizer or make_tokenizer()).save_pretrained(folder)
        return Renderer.load(PretrainedConfig(path=str(folder)), DataConfig(**data), template_from)

    return load


@pytest.fixture(scope="module", params=tiny_vision.FAMILIES)
def vision_model(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp(request.param), request.param, split_images=True)


def vision_renderer(path, **processor_kwargs):
    return Renderer.load(PretrainedConfig(path=str(path), processor_kwargs=processor_kwargs), DataConfig())


def shown(renderer, example):
    """The sequence as text, with each trained run in brackets."""
    tokens = [renderer.tokenizer.decode([token]) for token in example.ids.tolist()]
    marked = "".join(f"[{token}]" if trained else token for token, trained in zip(tokens, example.trained, strict=True))
    return renderer.tokenizer.decode(example.prompt.ids) + marked.replace("][", "")


def test_every_prompt_shape_gives_the_ids_of_the_models_own_template(text_renderer):
    renderer = text_renderer()
    expected = make_tokenizer().apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    parts = [{"type": "text", "text": "Hi", "image": None}]
    shapes = [
        {"prompt": "Hi"},
        {"question": "Hi"},
        {"prompt": [user(parts)]},
        {"messages": [user("Hi"), assistant("x")]},
    ]
    for shape in rows_of(*shapes):
        assert (renderer.prompt(shape).ids.tolist(), renderer.prompt(shape).text) == (expected, HI)


def test_the_system_message_yields_to_a_rows_own_and_the_instruction_follows_the_question(text_renderer):
    renderer = text_renderer(system="Ours", instruction="Think.")
    own = row(prompt=[{"role": "system", "content": "Theirs"}, user("Hi")])
    for system, shape in [("Ours", row(question="Hi")), ("Theirs", own), ("Theirs", own)]:
        assert renderer.prompt(shape).text == f"<|im_start|>system\n{system}{END}\n" + HI.replace("Hi", "Hi\n\nThink.")


@pytest.mark.parametrize(("chat_template", "prompt"), [(True, "Hi"), (False, "Hi"), (False, "<|bos|>Hi")])
def test_a_prompt_has_one_bos_when_both_template_and_tokenizer_add_it(text_renderer, chat_template, prompt):
    renderer = text_renderer(make_tokenizer("{{ bos_token }}" + CHATML, adds_bos=True), chat_template=chat_template)
    rendered = renderer.prompt(row(prompt=prompt))
    assert rendered.ids.tolist().count(BOS) == 1
    assert rendered.text == renderer.tokenizer.decode(rendered.ids) == "<|bos|>" + (HI if chat_template else "Hi")


def test_template_options_switch_thinking_off_and_a_misspelt_one_is_reported(text_renderer, caplog):
    def opening(**options):
        return text_renderer(make_tokenizer(OPENS_THINKING), template_kwargs=options).prompt(row(prompt="Hi")).text

    assert (opening(), opening(enable_thinking=False)) == (HI + "<think>", HI)
    assert "never used" not in caplog.text
    opening(enable_thinkng=False)
    assert "enable_thinkng is never used" in caplog.text


def test_a_prompt_that_ends_with_the_assistant_is_continued(text_renderer):
    assert text_renderer().prompt(row(prompt=[user("Hi"), assistant("Well,")])).text == HI + "Well,"


def test_a_base_model_takes_plain_questions_and_refuses_messages(text_renderer):
    renderer = text_renderer(make_tokenizer(None))
    assert renderer.prompt(row(question="Hi")).text == "Hi"
    with pytest.raises(UserError, match=r"row 1: .*has no chat template"):
        renderer.prompt(row(prompt=[user("Hi")]))


def test_a_borrowed_template_writes_the_lenders_end_token_also_after_saving(text_renderer, tmp_path):
    teacher = text_renderer(make_tokenizer(CHATML.replace(END, "{{ eos_token }}")))
    student = text_renderer(make_tokenizer(None, eos=END_OF_TEXT), template_from=teacher)
    assert student.prompt(row(prompt="Hi")).text == HI
    student.save(tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert saved.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=False) == HI


def test_a_folder_without_a_model_or_its_tokenizer_is_a_user_error(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path / "bare")
    for path in (tmp_path / "absent", tmp_path, tmp_path / "bare"):
        with pytest.raises(UserError, match=path.name):
            Renderer.load(PretrainedConfig(path=str(path)), DataConfig())


@pytest.mark.parametrize(("template", "thought"), [(CHATML, ""), (EMPTY_THOUGHT, "<think></think>")])
def test_only_assistant_turns_and_their_end_tokens_are_trained(text_renderer, template, thought):
    renderer = text_renderer(make_tokenizer(template))
    example = renderer.replies(
        row(messages=[user("Hi"), assistant("Hi"), user("Hi"), assistant("ab"), user("?")]), "demonstration"
    )[0]
    assert example.prompt.text == HI
    assert shown(renderer, example) == f"{HI}[Hi{END}]\n{HI}{thought}[ab{END}]"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"prompt": "Hi", "completion": "Yo"}, f"{HI}[Yo{END}]"),
        ({"problem": "Hi", "answer": 7}, f"{HI}[7{END}]"),
        (
            {"prompt": [user("Hi"), assistant("A"), user("Hi")], "completion": [assistant("B")]},
            f"{HI}A{END}\n{HI}[B{END}]",
        ),
        ({"text": "Once"}, f"O[nce{END}]"),
    ],
)
def test_each_demonstration_shape_trains_its_reply_and_is_measured_exactly(text_renderer, columns, expected):
    renderer = text_renderer()
    example = renderer.replies(row(**columns), "demonstration")[0]
    assert shown(renderer, example) == expected
    assert renderer.measure([row(**columns)], "demonstration") == [len(example.prompt.ids) + len(example.ids)]


def test_a_document_follows_the_tokenizers_bos(text_renderer):
    renderer = text_renderer(make_tokenizer(adds_bos=True))
    for text in ("Once", f"<|bos|>Once{END}"):
        assert shown(renderer, renderer.replies(row(text=text), "demonstration")[0]) == f"<|bos|>[Once{END}]"


def test_no_token_spans_the_prompt_and_the_reply(text_renderer):
    renderer = text_renderer(chat_template=False)
    example = renderer.replies(row(prompt="a", completion="bab"), "demonstration")[0]
    assert renderer.tokenizer.convert_ids_to_tokens([*example.prompt.ids, *example.ids]) == ["a", "b", "ab", END]


def test_a_reply_gets_no_space_from_a_tokenizer_that_puts_one_before_a_text(text_renderer):
    core = Tokenizer(models.BPE({"</s>": 0, "▁": 1, "a": 2, "b": 3}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    renderer = text_renderer(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    example = renderer.replies(row(prompt="a", completion="b"), "demonstration")[0]
    assert (example.prompt.ids.tolist(), example.ids.tolist()) == ([1, 2], [3, 0])


def test_a_template_that_writes_no_end_token_still_teaches_the_model_to_stop(text_renderer):
    renderer = text_renderer(make_tokenizer("{% for m in messages %}{{ m.content }}\n{% endfor %}"))
    assert renderer.replies(row(prompt="Hi", completion="Yo"), "demonstration")[0].ids[-1] == EOS


def test_a_template_that_garbles_the_finished_turn_is_refused(text_renderer):
    renderer = text_renderer(make_tokenizer(CHATML + "{% if add_generation_prompt %}Answer:{% endif %}"))
    with pytest.raises(UserError, match=r"row 1: .*Answer:.*template_kwargs"):
        renderer.replies(row(prompt="Hi", completion="Yo"), "demonstration")


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"prompt": "Hi", "chosen": " yes", "rejected": " yuck"}, HI),
        ({"prompt": [user("Hi")], "chosen": [assistant(" yes")], "rejected": [assistant(" yuck")]}, HI),
        ({"chosen": [user("Hi"), assistant(" yes")], "rejected": [user("Hi"), assistant(" yuck")]}, HI),
        ({"prompt": "Hi", "chosen": [user("Hi"), assistant(" yes")], "rejected": [user("Hi"), assistant(" yuck")]}, HI),
        ({"chosen": "Say it: yes", "rejected": "Say it: yuck"}, "Say it:"),
    ],
)
def test_chosen_and_rejected_share_one_prompt(text_renderer, columns, prompt):
    renderer = text_renderer()
    chosen, rejected = renderer.replies(row(**columns), "preference")
    assert chosen.prompt is rejected.prompt
    assert [shown(renderer, chosen), shown(renderer, rejected)] == [f"{prompt}[ yes{END}]", f"{prompt}[ yuck{END}]"]
    assert renderer.measure([row(**columns)], "preference") == [len(rejected.prompt.ids) + len(rejected.ids)]


@pytest.mark.parametrize(
    ("kind", "columns", "message"),
    [
        ("prompt", {"text": "Once"}, "prompt is missing"),
        ("prompt", {"prompt": "Hi", "image": picture(8, 8)}, "text-only model"),
        ("demonstration", {"prompt": "Hi"}, "nothing to imitate"),
        ("preference", {"prompt": "Hi", "chosen": "a"}, "'rejected' is missing"),
    ],
)
def test_a_row_that_lacks_what_the_run_needs_is_refused_up_front(text_renderer, kind, columns, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        drop_overlong(rows_of(columns), text_renderer(), 1000, kind)


def test_a_last_row_that_is_one_token_too_long_is_dropped_and_reported(text_renderer, caplog):
    rows = rows_of(*({"prompt": "x" * size} for size in [3] * 200 + [10, 11]))
    frame = len(make_tokenizer()(HI)["input_ids"]) - len("Hi")
    kept, lengths = drop_overlong(rows, text_renderer(), frame + 10, "prompt")
    assert list(kept) == list(rows)[:-1]
    assert lengths == Lengths(202, 1, frame + 3, frame + 11, frame + 10)
    assert "the training rows, row 202" in caplog.text
    assert f"raise data.max_prompt_tokens to {frame + 11}" in caplog.text
    with pytest.raises(UserError, match=r"All 202 rows.*data\.max_prompt_tokens"):
        drop_overlong(rows, text_renderer(), frame + 2, "prompt")


def test_the_model_takes_a_prompts_ids_and_pixels_as_they_are(vision_model):
    renderer, model = (
        vision_renderer(vision_model),
        transformers.AutoModelForImageTextToText.from_pretrained(vision_model),
    )
    images = [picture(40, 40), picture(90, 20, seed=1)]
    prompt = renderer.prompt(row(question="<image>or<image>?", images=images))
    pixels = AutoImageProcessor.from_pretrained(vision_model)([images], return_tensors="pt")
    assert prompt.vision.keys() == pixels.keys()
    assert all(torch.equal(prompt.vision[name], pixels[name]) for name in pixels)
    assert prompt.text.count(renderer.tokenizer.decode([model.config.image_token_id])) == 2

    def last_logits(prompt):
        is_image = (prompt.ids == model.config.image_token_id).int()[None]
        types = {"mm_token_type_ids": is_image} if "image_grid_thw" in prompt.vision else {}
        return model(input_ids=prompt.ids[None], **prompt.vision, **types).logits[0, -1]

    other = renderer.prompt(row(question="<image>or<image>?", images=[picture(40, 40, seed=2), images[1]]))
    assert (last_logits(prompt) - last_logits(other)).abs().max() > 1e-3


def test_images_go_first_without_markers_and_markers_must_match_them(vision_model):
    renderer, image = vision_renderer(vision_model), picture(16, 16)
    shapes = [{"question": "Hi"}, {"question": "<image>Hi"}, {"prompt": [user([{"type": "image"}, "Hi"])]}]
    assert len({renderer.prompt(row(**shape, image=image)).text for shape in shapes}) == 1
    assert renderer.prompt(row(question="Hi")).vision == {}
    for images in ([], [image]):
        with pytest.raises(UserError, match=f"row 1: the prompt has 2 <image> .* {len(images)} image"):
            renderer.prompt(row(question="<image><image>", images=images))
    with pytest.raises(UserError, match="after the first assistant turn"):
        renderer.replies(
            row(messages=[user("a"), assistant("b"), user("<image>"), assistant("c")], image=image), "demonstration"
        )[0]


def test_lengths_count_each_images_expansion_exactly(vision_model):
    renderer, chance = vision_renderer(vision_model), random.Random(0)
    images = [[picture(chance.randint(1, 70), chance.randint(1, 70)) for _ in range(n % 3)] for n in range(90)]
    rows = rows_of(*({"question": "Hi", "images": some} for some in images))
    true = [len(renderer.prompt(one).ids) for one in rows]
    assert renderer.measure(list(rows), "prompt") == true
    kept, _ = drop_overlong(rows, renderer, max(true) - 1, "prompt")
    assert [one.origin for one in kept] == [
        one.origin for one, size in zip(rows, true, strict=True) if size < max(true)
    ]
    with pytest.raises(UserError, match="row 1: an image is not in a known format"):
        drop_overlong(rows_of({"question": "Hi", "image": b"junk"}), renderer, 1000, "prompt")


def test_lengths_stay_exact_when_images_are_stretched_to_whole_tiles(tmp_path):
    renderer = vision_renderer(save_vision_model(tmp_path, "idefics3", split_images=True), size={"longest_edge": 20})
    rows = list(rows_of(*({"question": "Hi", "image": picture(40, height)} for height in (8, 28))))
    true = [len(renderer.prompt(one).ids) for one in rows]
    assert true[0] < true[1]
    assert renderer.measure(rows, "prompt") == true


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_teacher_expands_the_students_prompt_in_its_own_way(tmp_path, family):
    student, teacher = (vision_renderer(save_vision_model(tmp_path / f"{n}", family, image_side=n)) for n in (2, 3))
    image_id = transformers.AutoConfig.from_pretrained(tmp_path / "2").image_token_id
    pictured, plain = row(question="Hi", image=picture(40, 40)), row(question="Hi")
    own = student.prompt(pictured)
    again = teacher.reencode(own)
    assert [int((prompt.ids == image_id).sum()) for prompt in (own, again)] == [4, 9]
    assert torch.equal(own.ids[own.ids != image_id], again.ids[again.ids != image_id])
    text_only = student.prompt(plain)
    assert teacher.reencode(text_only) is text_only


def test_processor_options_take_effect_and_are_saved(vision_model, tmp_path):
    pictured = row(question="Hi", image=picture(64, 64))
    choices = [{"max_pixels": 100}, {"size": {"shortest_edge": 64, "longest_edge": 100}}]
    for options in [{"do_image_splitting": False}] if "idefics" in Path(vision_model).name else choices:
        renderer = vision_renderer(vision_model, **options)
        ids = renderer.prompt(pictured).ids
        assert len(ids) < len(vision_renderer(vision_model).prompt(pictured).ids)
        assert renderer.measure([pictured], "prompt") == [len(ids)]
        shutil.copy(Path(vision_model, "config.json"), tmp_path)
        renderer.save(tmp_path)
        assert torch.equal(vision_renderer(tmp_path).prompt(pictured).ids, ids)


def test_an_unknown_or_unusable_processor_option_is_refused(vision_model, tiny_llama):
    with pytest.raises(UserError, match=r"no option 'do_resze'\. Did you mean 'do_resize'"):
        vision_renderer(vision_model, do_resze=False)
    with pytest.raises(UserError, match="processor_kwargs"):
        vision_renderer(vision_model, image_mean="grey")
    with pytest.raises(UserError, match="text-only"):
        vision_renderer(tiny_llama, do_resize=False)


def test_a_saved_processor_loads_with_plain_transformers_and_keeps_its_video_settings(tmp_path):
    original = save_vision_model(tmp_path / "original", "idefics3")
    Path(original, "video_preprocessor_config.json").write_text('{"fps": 3}')
    renderer, image = vision_renderer(original), picture(20, 30)
    renderer.save(tmp_path / "saved")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    text = processor.apply_chat_template(
        [user([{"type": "image"}, {"type": "text", "text": "Hi"}])], add_generation_prompt=True
    )
    assert processor(text=text, images=image)["input_ids"] == [
        renderer.prompt(row(question="Hi", image=image)).ids.tolist()
    ]
    assert json.loads((tmp_path / "saved" / "video_preprocessor_config.json").read_text()) == {"fps": 3}
