"""A real llama.cpp server on SmolLM2 or Granite, converted here from the published weights."""

import contextlib
import json
import subprocess
import time

import httpx
from safetensors.torch import load_file

from duplex.system.hub import hub_file
from tests.support.audio import require_program
from tests.support.server import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# SmolLM2's own format, with tool calls as Qwen writes them, and with what Gemma, Mistral and Qwen each refuse.
STRICT_TEMPLATE = r"""
{%- set order = namespace(next="user") %}
{%- for message in messages %}
  {%- if message.role == "system" %}
    {%- if not loop.first %}{{ raise_exception("A system message must come first.") }}{% endif %}
  {%- elif message.role != "tool" and not message.tool_calls %}
    {%- if message.role != order.next %}{{ raise_exception("Roles must alternate.") }}{% endif %}
    {%- set order.next = "assistant" if message.role == "user" else "user" %}
  {%- endif %}
{%- endfor %}
{%- if tools %}
  {{- "<|im_start|>system\nYou can call these tools:\n" + tools | tojson + "<|im_end|>\n" }}
{%- endif %}
{%- for message in messages %}
  {{- "<|im_start|>" + message.role + "\n" + (message.content or "") }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + "}\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}
""".strip()


def write_gguf(path, model):
    import gguf

    config, tokenizer, template = (
        json.loads(hub_file(model, name).read_text())
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    is_granite = config["model_type"] == "granitemoehybrid"
    out = gguf.GGUFWriter(path, "granite" if is_granite else "llama")
    if is_granite:
        out.add_embedding_scale(config["embedding_multiplier"])
        out.add_attention_scale(config["attention_multiplier"])
        out.add_residual_scale(config["residual_multiplier"])
        out.add_logit_scale(config["logits_scaling"])
    out.add_context_length(2048)
    out.add_block_count(config["num_hidden_layers"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])

    added, kinds = tokenizer["added_tokens"], gguf.TokenType
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    special = {token["id"]: kinds.CONTROL if token["special"] else kinds.USER_DEFINED for token in added}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("dbrx" if is_granite else "smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types([special.get(i, kinds.NORMAL) for i in range(len(vocabulary))])
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(template.get("chat_template") or hub_file(model, "chat_template.jinja").read_text())

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in _as_llama(load_file(hub_file(model, "model.safetensors"))):
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbours, where the checkpoint turns halves
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        out.add_tensor(
            names.get_name(name, (".weight",)), (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy()
        )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _as_llama(tensors):
    for name, tensor in tensors.items():
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), tensor


@contextlib.contextmanager
def llama_server(folder, template=None, name=MODEL):
    """`template` replaces the model's own chat template. The model is converted once for each folder."""
    program, port, model = require_program("llama-server"), free_port(), folder / "chat.gguf"
    if not model.exists():
        write_gguf(model, name)
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "--temp", "0", "-t", "1"]
    if template:
        (folder / "template.jinja").write_text(template)
        command += ["--chat-template-file", folder / "template.jinja"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_up(port):
                assert process.poll() is None, (folder / "log").read_text()[-2000:]
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_up(port):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
