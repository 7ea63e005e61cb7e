"""Hugging Face's `generate` with GPT-2, a Llama-style chat model and Whisper, beside eager's.

Give it a WAV file of speech, 16 kHz and 16 bits in one channel, to have that transcribed too.
"""

import sys
import time
import wave
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

import rushlight

WRITER = "openai-community/gpt2"
ASSISTANT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LISTENER = "openai/whisper-tiny"
PROMPTS = ["A rushlight is a kind of", "Before there was electric light, most families"]
QUESTION = "Why does a candle need a wick?"
SAMPLE_RATE = 16000


def compare(title: str, model: Any, fast: Any, **arguments: Any) -> Tensor:
    """Returns the compiled model's tokens."""
    fast.generate(**arguments)  # which compiles
    start = time.perf_counter()
    tokens: Tensor = fast.generate(**arguments)
    middle = time.perf_counter()
    agree = torch.equal(tokens, model.generate(**arguments))
    print(
        f"\n{title}: {middle - start:.2f} s, and {time.perf_counter() - middle:.2f} s in eager, "
        f"for {'the same' if agree else 'other'} tokens"
    )
    return tokens


def write(name: str = WRITER, tokens: int = 32) -> list[str]:
    """Beam search on a batch that is padded on the left."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name)
    written = compare(
        name,
        model,
        rushlight.compile(model, fullgraph=True),
        **tokenizer(PROMPTS, padding=True, return_tensors="pt"),
        max_new_tokens=tokens,
        num_beams=2,
        no_repeat_ngram_size=2,
        pad_token_id=tokenizer.pad_token_id,
    )
    return list(tokenizer.batch_decode(written, skip_special_tokens=True))


def answer(tokens: int = 48) -> Any:
    """Greedy search with frozen weights and a static cache."""
    tokenizer: Any = AutoTokenizer.from_pretrained(ASSISTANT)
    model = AutoModelForCausalLM.from_pretrained(ASSISTANT, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    fast = rushlight.compile(model, freeze=True, fullgraph=True)
    written = compare(
        ASSISTANT, model, fast, **prompt, max_new_tokens=tokens, cache_implementation="static"
    )
    return tokenizer.decode(written[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


def transcribe(path: str) -> Any:
    with wave.open(path) as file:
        if file.getparams()[:3] != (1, 2, SAMPLE_RATE):
            sys.exit(f"{path} is not 16 kHz and 16 bits in one channel")
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
    processor = AutoProcessor.from_pretrained(LISTENER)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(LISTENER)
    sound = processor((samples / 2**15).numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    written = compare(LISTENER, model, rushlight.compile(model, fullgraph=True), **sound)
    return processor.decode(written[0], skip_special_tokens=True)


if __name__ == "__main__":
    print(*write(), sep="\n")
    print(answer())
    for argument in sys.argv[1:]:
        print(transcribe(argument))
