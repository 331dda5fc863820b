"""A GPU machine may have torch, triton, numpy, safetensors, sentencepiece and pytest, and none of these."""

ABSENT = [
    *("av", "babel", "charset_normalizer", "cryptography", "httpx", "huggingface_hub", "onnx", "onnxruntime", "openai"),
    *("piper", "prometheus_client", "psutil", "pydantic", "pyloudnorm", "pytest_asyncio", "pytest_timeout", "scipy"),
    *("silero_vad", "soundfile", "starlette", "tqdm", "transformers", "uvicorn", "uvloop", "websockets"),
]
