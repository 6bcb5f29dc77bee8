"""Train a tiny model to predict the next frame's codes, on a folder of tokens.

    wdsproc demo -o tokens
    python tools/train_example.py tokens

It also runs under torchrun. On the demo's few clips the model only learns them by heart.
"""

import argparse
import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import wdsproc


class TokenModel(nn.Module):
    def __init__(self, codebooks: int, codebook_size: int, width: int = 64) -> None:
        super().__init__()
        self.offsets = codebook_size * torch.arange(codebooks)[:, None]
        self.embedding = nn.Embedding(codebooks * codebook_size, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, codebooks * codebook_size)

    def forward(self, codes: Tensor, mask: Tensor) -> Tensor:
        """The loss on codes `[B, K, T]`, over the frames that `mask` `[B, T]` has as real."""
        frames = self.embedding(codes + self.offsets).sum(1)
        states, _ = self.recurrent(nn.functional.pad(frames, (0, 0, 1, -1)))  # each sees the frames before
        targets = codes.transpose(1, 2)[mask]
        return nn.functional.cross_entropy(
            self.head(states[mask]).view(targets.numel(), -1), targets.flatten()
        )


def train(folder: str, stream: str, epochs: int, workers: int) -> Iterator[float]:
    """Yields each epoch's mean loss."""
    torch.manual_seed(0)
    data = wdsproc.load(folder, streams=stream, codebooks=2, crop_frames=100, batch_frames=400)
    loader = DataLoader(data, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    model: nn.Module = TokenModel(data.codebooks, data.codebook_size)
    if torch.distributed.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        data.set_epoch(epoch)
        losses = []
        for batch in loader:
            loss = model(batch[stream], batch[f"{stream}.mask"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        yield sum(losses) / len(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="an output of `wdsproc demo` or `wdsproc tokenize`")
    parser.add_argument("--stream", default="mimi", help="default %(default)s")
    parser.add_argument("--epochs", type=int, default=20, help="default %(default)s")
    parser.add_argument("--workers", type=int, default=1, help="default %(default)s")
    given = parser.parse_args()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    try:
        for epoch, loss in enumerate(train(given.folder, given.stream, given.epochs, given.workers)):
            if os.environ.get("RANK", "0") == "0":
                print(f"epoch {epoch}: loss {loss:.3f}", flush=True)
    except wdsproc.WdsprocError as error:
        raise SystemExit(str(error)) from error
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
