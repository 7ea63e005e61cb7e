"""Fine-tunes pretrained MiniLM to sort support messages. The loop is the usual one."""

import time

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rushlight

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

# A model wrote and labelled these. Each topic's last message is held out.
MESSAGES = {
    "billing": [
        "I was charged twice this month.",
        "Can I have a copy of my invoice?",
        "Please refund the difference to my card.",
        "Why has the price of my plan gone up?",
        "There is a fee on my statement that I do not recognise.",
    ],
    "delivery": [
        "My parcel has not arrived.",
        "Can you ship the order to another address?",
        "The courier left the box in the rain.",
        "Tracking has shown no movement since Monday.",
        "When will the package get here?",
    ],
    "software": [
        "The app crashes when I open it.",
        "I cannot log in after the update.",
        "The page shows an error and then goes blank.",
        "Syncing with my laptop never finishes.",
        "The program freezes whenever I press save.",
    ],
}


def main(steps: int = 20) -> list[str]:
    """Returns the topics that the model then gives to the held-out messages."""
    torch.manual_seed(0)
    topics = list(MESSAGES)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(topics))
    model = rushlight.compile(model, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    texts = [text for topic in topics for text in MESSAGES[topic][:-1]]
    labels = torch.tensor([i for i, topic in enumerate(topics) for _ in MESSAGES[topic][:-1]])
    batch = tokenizer(texts, padding=True, return_tensors="pt")

    model.train()
    for step in range(1, steps + 1):
        start = time.perf_counter()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:2}  loss {loss.item():.3f}  {time.perf_counter() - start:5.2f} s")

    model.eval()
    held_out = [MESSAGES[topic][-1] for topic in topics]
    with torch.no_grad():
        logits = model(**tokenizer(held_out, padding=True, return_tensors="pt")).logits
    answers = [topics[index] for index in logits.argmax(dim=1)]
    for answer, text in zip(answers, held_out, strict=True):
        print(f"{answer:>9}: {text}")
    return answers


if __name__ == "__main__":
    main()
