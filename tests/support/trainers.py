"""Run under torchrun: each way of training writes down the first text id of every row that it was given."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import wdsproc

tokens, tokenizer, folder = sys.argv[1:]
seen = {}


def reader(**options):
    return wdsproc.load(tokens, template="tts", tokenizer=tokenizer, length=64, **options)


def names(batch):
    return batch["input_ids"][:, 2].tolist()


def tiny_model(data):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=data.template.vocab_size, **sizes)
    )


def with_trainer(name, resume=None, **options):
    data, found = reader(), seen.setdefault(name, [])
    model = tiny_model(data)
    model.register_forward_pre_hook(lambda _, __, batch: found.extend(names(batch)), with_kwargs=True)
    settings = {
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "save_steps": 7,
        "ddp_backend": "gloo",
    }
    arguments = transformers.TrainingArguments(
        f"{folder}/trainer", use_cpu=True, disable_tqdm=True, **settings, **options
    )
    transformers.Trainer(model, arguments, data.collate, data).train(resume)


def with_accelerate(name, prepare=True, loading=None, **options):
    accelerator, data = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)), reader()
    loader = DataLoader(data, 2, collate_fn=data.collate, **(loading or {}))
    loader = accelerator.prepare(loader) if prepare else loader
    assert len(loader) == 5
    seen[name] = []
    for epoch in range(2):
        data.set_epoch(epoch)
        seen[name] += [each for batch in loader for each in names(batch)]


if __name__ == "__main__":
    with_trainer("trainer")
    with_trainer("trainer, resumed", f"{folder}/trainer/checkpoint-7")
    with_trainer("trainer with workers", dataloader_num_workers=3)
    with_trainer(
        "trainer on every rank", dataloader_num_workers=2, accelerator_config={"dispatch_batches": False}
    )
    with_accelerate("accelerate")
    with_accelerate(
        "accelerate, spawned",
        loading={"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    )
    with_accelerate("accelerate on every rank", dispatch_batches=False)
    with_accelerate("accelerate, stateful", use_stateful_dataloader=True)
    with_accelerate("accelerate, not prepared", prepare=False)

    data = reader()
    loader = Accelerator(cpu=True).prepare(DataLoader(data, 2, collate_fn=data.collate))
    data.set_epoch(1)
    seen["from the second epoch"] = [each for batch in loader for each in names(batch)]
    seen["afterwards"] = len(list(data))
    try:
        data.state_dict()
    except wdsproc.UsageError as error:
        seen["state"] = str(error)

    data = reader(pack=True)
    loader = Accelerator(cpu=True).prepare(DataLoader(data, 2, collate_fn=data.collate))
    model = tiny_model(data)
    assert {model(**batch).past_key_values for batch in loader} == {None}, "packed samples would meet"

    data, seen["ddp"] = reader(batch_size=2), []
    model = torch.nn.parallel.DistributedDataParallel(tiny_model(data))
    for batch in (batch for _, batch in zip(range(10), data.repeat(), strict=False)):
        model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.backward()
        seen["ddp"] += names(batch)
    try:
        len(Accelerator(cpu=True).prepare(DataLoader(reader(rank=0, world_size=2))))
    except wdsproc.UsageError as error:
        seen["refused"] = str(error)
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
