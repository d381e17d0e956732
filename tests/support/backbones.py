"""Small seeded backbones with random weights, which still tell colours and words apart."""

import json
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast, ResNetConfig, ResNetModel

IMAGE_SIZE = 32
_WORDS = (
    "red green blue yellow orange purple pink brown black white grey cyan "
    "circle square triangle stripes star ring a an the and on of for with ad sale new"
)


def tiny_backbones(folder: Path) -> tuple[str, str]:
    """Saves a ResNet and a BERT, and returns their folders as a spec names them."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _resnet(folder / "resnet"), _bert(folder / "bert")


def _resnet(folder: Path) -> str:
    config = ResNetConfig(embedding_size=16, hidden_sizes=[48], depths=[1], layer_type="basic")
    ResNetModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": IMAGE_SIZE}))
    return str(folder)


def _bert(folder: Path) -> str:
    # Any other word is spelt out, so no two words share their tokens.
    characters = string.ascii_lowercase + string.digits
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *_WORDS.split(),
        *characters,
        *(f"##{c}" for c in characters),
    ]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]", model_max_length=64
    ).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=64,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.1,
    )
    model = BertModel(config)
    with torch.no_grad():
        model.embeddings.word_embeddings.weight.mul_(10)  # so that words outweigh positions
    model.save_pretrained(folder)
    return str(folder)
