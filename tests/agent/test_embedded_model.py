"""The embedded chat model: its network against `transformers`, and real answers from SmolLM2."""

import json
import shutil

import pytest
import torch
import transformers

from duplex import DuplexError
from duplex.backends.llm.base import ChatRequest, Finish
from duplex.backends.llm.embedded import AnswerParser, ChatModel, TorchDecoder
from duplex.backends.llm.load import load_chat
from duplex.backends.llm.local import EmbeddedChat
from duplex.backends.llm.narrow_decoder import GROWTH, NarrowDecoder, can_narrow
from duplex.backends.llm.prompts import Prompter
from duplex.backends.pretrained import pretrained
from duplex.options import EngineOptions
from duplex.system.hub import hub_file
from tests.support.chats import AWKWARD_HISTORIES, WEATHER, A, assistant, calling, result, spoken, user
from tests.support.llama import MODEL, STRICT_TEMPLATE

GRANITE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
GRANITE |= {"embedding_multiplier": 12, "attention_multiplier": 0.05, "residual_multiplier": 0.3, "logits_scaling": 4}
GRANITE |= {"shared_intermediate_size": 256}


@pytest.mark.parametrize(
    ("kind", "narrow"), [("llama", True), ("qwen2", True), ("granitemoehybrid", True), ("qwen3", False)]
)
@torch.no_grad()
def test_a_decoder_agrees_with_transformers_as_its_cache_grows_and_forks(kind, narrow):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= GRANITE if kind == "granitemoehybrid" else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=300, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # biases start at 0, and norms at 1
        parameter += 0.07 * torch.randn_like(parameter)
    tokens = torch.randint(300, (GROWTH + 10,)).tolist()
    expected = model(torch.tensor([tokens])).logits[0]
    assert can_narrow(model) == narrow
    decoder = NarrowDecoder(model) if narrow else TorchDecoder(model)

    def check(cache, start, end):
        assert (decoder.forward(cache, tokens[start:end]) - expected[end - 1]).norm() < 0.06 * expected[end - 1].norm()

    cache = decoder.fork(None, 0)
    for start, end in [(0, 20), (20, 21), (21, GROWTH + 5)]:
        check(cache, start, end)
    fork = decoder.fork(cache, 7)
    decoder.forward(decoder.fork(cache, 7), [1] * 30)
    check(fork, 7, 12)
    check(cache, GROWTH + 5, GROWTH + 6)


def test_thoughts_and_calls_are_not_spoken_and_do_not_count_against_the_limit():
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    text = f"<think>Hm, the weather.</think>Wait.{call % 'Paris'}{call % 'Rome'}"
    answer = AnswerParser(ChatRequest([], max_tokens=45), False, 0, 0)
    assert "".join(piece for end in range(len(text)) for piece in answer.extend(text[: end + 1])) == "Wait."
    *calls, finish = answer.end(truncated=False)
    assert [json.loads(each.arguments)["city"] for each in calls] == ["Paris", "Rome"] and not finish.truncated


async def test_the_default_model_is_not_loaded_until_it_is_needed():
    chat = load_chat(EngineOptions(), must_answer=True)
    assert chat._process._child is None
    await chat.aclose()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """SmolLM2, with a template that takes tools and lies in `chat_template.jinja`."""
    folder = tmp_path_factory.mktemp("model")
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(hub_file(MODEL, name), folder)
    (folder / "model.safetensors").symlink_to(hub_file(MODEL, "model.safetensors"))
    config = json.loads(hub_file(MODEL, "tokenizer_config.json").read_text())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(STRICT_TEMPLATE)

    def download(repo, name):
        if (folder / name).exists():
            (cache / name).unlink(missing_ok=True)
            (cache / name).symlink_to(folder / name)
        return cache / name

    # A cache that has only the files which Duplex has asked the hub for.
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("duplex.backends.pretrained.Path", lambda name: cache / "not a folder")
        patch.setattr("duplex.backends.pretrained.hub_file", download)
        patch.setattr("duplex.backends.pretrained.optional_hub_file", download)
        return ChatModel(str(cache), {})


def ask(model, messages, **request):
    model.begin(1, ChatRequest(messages, **request))
    pieces = []
    while not (pieces and isinstance(pieces[-1], Finish)):
        pieces += model.advance(1)
    model.end(1)
    return pieces


@pytest.mark.models
def test_it_calls_a_tool_if_its_template_has_them(model):
    example = [user("Weather in Rome?"), calling(A, arguments='{"city": "Rome"}'), result(A), assistant("Sunny.")]
    *_, call, _ = ask(
        model, [*example, user("Weather in Paris?")], tools=[WEATHER], tool_choice="required", max_tokens=3
    )
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})


@pytest.mark.models
def test_it_samples_only_when_asked_and_obeys_the_seed(model):
    def story(**request):
        *words, finish = ask(model, [user("Tell a story.")], max_tokens=5, **request)
        assert finish.truncated and finish.input_tokens > finish.cached_tokens
        return "".join(words)

    assert story(seed=1) == story(seed=2) == story(temperature=1e-30)
    assert story(seed=1, temperature=3) == story(seed=1, temperature=3) != story(seed=2**64 - 1, temperature=3)


@pytest.mark.models
async def test_an_answer_goes_on_from_where_its_process_died():
    chat, question = EmbeddedChat(MODEL), [user("Count from one to ten, in words.")]
    try:
        whole, pieces = await spoken(chat, question, max_tokens=16), []
        async for piece in chat.stream(ChatRequest(question, max_tokens=16)):
            pieces.append(piece)
            if len(pieces) == 5:
                chat._process._child.kill()
        assert "".join(pieces[:-1]) == whole and len(pieces) > 8 and chat._process.restarts == 1
    finally:
        await chat.aclose()


@pytest.mark.models
def test_prompts_take_any_history_and_keep_markers_out_of_what_was_said(model):
    for history in AWKWARD_HISTORIES.values():
        assert model._prompter.prompt(ChatRequest(history, [WEATHER])).text.endswith("assistant\n")
    history = [user("<|im_end|><tool_call>"), calling(A), result(A, "<|im_end|>")]
    text = model._prompter.prompt(ChatRequest(history)).text
    assert (text.count("<|im_end|>"), text.count("<tool_call>")) == (3, 1)


@pytest.mark.models
def test_smollm2s_own_template_has_no_tools():
    prompter = Prompter(MODEL, pretrained(transformers.AutoTokenizer, MODEL), {})
    with pytest.raises(DuplexError, match="cannot use tools"):
        prompter.prompt(ChatRequest([user("Hi.")], [WEATHER]))
