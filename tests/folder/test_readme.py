"""What the user writes in a folder's README.md stays, and the card stays true."""

import pytest

from devkit.shards import write_tar
from tests.support.reruns import members, tokenize
from tests.support.sources import load_dataset


@pytest.fixture
def readme(tmp_path):
    write_tar(tmp_path / "in/train/0.tar", members([1]))
    tokenize(tmp_path / "in", tmp_path / "out", root=str(tmp_path / "in"))
    return tmp_path / "out/README.md"


def grow(readme, name):
    write_tar(readme.parent.parent / f"in/{name}.tar", members([2]))
    assert tokenize(readme.parent.parent / "in", readme.parent).run["shards"] == 1


def test_an_untouched_card_follows_the_folder(readme):
    grow(readme, "train/1")
    assert "2 samples in 2 shards" in readme.read_text()


@pytest.mark.parametrize("edit", [lambda text: text + "Mine.\n", lambda text: text.replace("Token", "My")])
def test_an_edited_text_is_kept_as_it_is(readme, notices, edit):
    readme.write_text(edited := edit(readme.read_text()))
    grow(readme, "train/1")
    assert readme.read_text() == edited and not notices()


def test_a_new_split_joins_the_front_matter_beside_the_users_own_keys_and_text(readme, notices):
    readme.write_text(readme.read_text().replace("---\n", "---\nlicense: cc0-1.0\n", 1) + "Mine.\n")
    grow(readme, "test/0")
    assert readme.read_text().startswith("---\nlicense: cc0-1.0\n") and readme.read_text().endswith("Mine.\n")
    assert load_dataset(readme.parent).num_rows == {"train": 1, "test": 1} and not notices()


@pytest.mark.parametrize("edit", [lambda data: b"Mine \xff", lambda data: data.replace(b"*.tar", b"0.tar")])
def test_where_the_front_matter_is_the_users_the_true_card_goes_beside_it(readme, notices, edit):
    readme.write_bytes(edited := edit(readme.read_bytes()))
    grow(readme, "test/0")
    assert readme.read_bytes() == edited and "copy them from __wdsproc__/card.md" in notices()[0]
    assert "test/*.tar" in (readme.parent / "__wdsproc__/card.md").read_text()
