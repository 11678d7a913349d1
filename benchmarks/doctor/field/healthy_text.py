"""Correct scripts that learn from text and other sequences of tokens."""

import torch
from ignite.engine import Events
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW
from torch.utils.data import DataLoader, default_collate

import ignite_tb_ext as tb

from .healthy_parts import (
    ALPHABET,
    by_hand,
    characters,
    hits,
    passages,
    predict,
    split,
    update,
    with_ignite,
    with_tb,
)
from .script import Script, healthy

PAD, START, MASK, VOCABULARY = range(len(ALPHABET), len(ALPHABET) + 4)
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": PAD,
}


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def dict_loaders(batch_size, **columns):
    rows = zip(*columns.values(), strict=True)
    samples = [dict(zip(columns, row, strict=True)) for row in rows]
    cut = len(samples) * 9 // 10
    return DataLoader(samples[:cut], batch_size, shuffle=True), DataLoader(samples[cut:], 128)


def own_loss(model, optimizer, loaders, epochs, shifted=False):
    """A script for a model that returns its loss. The score is the accuracy of its tokens."""
    train, valid = loaders

    def score():
        batch = valid.collate_fn(valid.dataset)
        logits, labels = predict(model, **batch).logits, batch["labels"]
        return hits(logits[:, :-1], labels[:, 1:]) if shifted else hits(logits, labels)

    trainer = tb.create_trainer(model, optimizer)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()})
    return Script(trainer, train, epochs, score, evaluator=evaluator, valid_data=valid)


@healthy
def gpt2() -> Script:
    """GPT-2, with tied embeddings, is given labels that equal its inputs and shifts them itself."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        initializer_range=0.1,
        bos_token_id=START,
        eos_token_id=PAD,
    )
    model, ids = GPT2LMHeadModel(config), passages(1240, 16)
    loaders = dict_loaders(16, input_ids=ids, labels=ids)
    script = own_loss(model, AdamW(model.parameters(), 5e-3), loaders, 3, shifted=True)
    tb.GradientClipping(1.0).attach(script.trainer)
    return script


@healthy
def masked_language_model() -> Script:
    """Each batch is masked afresh, and most labels are -100, for ModernBERT to fill in."""
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    def collate(samples):
        ids = default_collate(samples)
        chosen = torch.rand(ids.shape) < 0.2
        hidden = chosen & (torch.rand(ids.shape) < 0.9)
        return {"input_ids": ids.masked_fill(hidden, MASK), "labels": ids.where(chosen, -100)}

    special = {f"{name}_token_id": START for name in ("bos", "eos", "cls", "sep")}
    model = ModernBertForMaskedLM(ModernBertConfig(**SMALL, **special, initializer_range=0.1))
    ids = list(passages(2700, 12))
    train = DataLoader(ids[:2240], 32, shuffle=True, collate_fn=collate)
    valid = DataLoader(ids[2240:], 128, collate_fn=collate)
    return own_loss(model, AdamW(model.parameters(), 5e-3), (train, valid), 3)


@healthy
def bert_unused_pooler() -> Script:
    """A tagger of the ends of words is built on `BertModel`, whose pooler gets no gradient."""
    from transformers import BertConfig, BertModel

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = BertModel(BertConfig(**SMALL)), nn.Linear(32, 2)

        def forward(self, ids):
            return self.head(self.bert(ids, attention_mask=ids != PAD).last_hidden_state)

    text = passages(1400, 17)
    ids, labels = text[:, :-1], (text[:, 1:] == 0).long()
    padding = torch.arange(16) >= torch.randint(8, 17, (len(ids), 1))
    ids, labels = ids.masked_fill(padding, PAD), labels.masked_fill(padding, -100)
    model = Tagger()
    loaders = split(ids, labels, batch_size=16)

    def score():
        x, y = loaders[1].dataset.tensors
        return roc_auc_score(y[y >= 0], predict(model, x).softmax(2)[y >= 0, 1])

    return with_ignite(model, AdamW(model.parameters(), 3e-3), token_loss, loaders, 3, score)


@healthy
def t5() -> Script:
    """T5 learns to sort up to six letters, with padded inputs and labels."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=1,
        num_heads=2,
        pad_token_id=PAD,
        decoder_start_token_id=START,
    )
    model = T5ForConditionalGeneration(config)
    real = torch.arange(6) < torch.randint(3, 7, (1200, 1))
    ids = torch.randint(1, 27, real.shape).where(real, PAD)
    labels = ids.sort().values.where(real, -100)
    loaders = dict_loaders(16, input_ids=ids, attention_mask=real.long(), labels=labels)
    return own_loss(model, AdamW(model.parameters(), 1e-2), loaders, 3)


@healthy
def lora() -> Script:
    """LoRA, half of it starting at zero, teaches a frozen Llama to write backwards."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    base, text = LlamaForCausalLM(LlamaConfig(**SMALL)), passages(1560, 16)
    optimizer = AdamW(base.parameters(), 5e-3)
    for ids in text[:960].split(24):  # stands in for downloading a trained model
        update(optimizer, base(ids, labels=ids).loss)
    base.zero_grad()
    model = get_peft_model(
        base, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    ids = text[960:].flip(1)
    loaders = dict_loaders(8, input_ids=ids, labels=ids)
    return own_loss(model, AdamW(model.parameters(), 5e-3), loaders, 3, shifted=True)


class Encoder(nn.Module):
    """Logits for each position, with attention under an optional mask."""

    def __init__(self, length, mask=None):
        super().__init__()
        self.tokens, self.mask = nn.Embedding(VOCABULARY, 32), mask
        self.positions = nn.Parameter(torch.randn(length, 32))
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 1, nn.LayerNorm(32), enable_nested_tensor=False)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, ids):
        return self.head(self.body(self.tokens(ids) + self.positions, self.mask))


@healthy
def prefix_language_model() -> Script:
    """Attention sees ahead within the prefix, and the loss counts only what follows it."""
    text, prefix = passages(1400, 17), 6
    hidden = torch.ones(16, 16, dtype=torch.bool).triu(1)
    hidden[:, :prefix] = False
    labels = text[:, 1:].clone()
    labels[:, : prefix - 1] = -100
    model = Encoder(16, hidden)
    loaders = split(text[:, :-1], labels, batch_size=16)
    return with_tb(model, AdamW(model.parameters(), 5e-3), token_loss, loaders, 3)


@healthy
def lstm_carried_state() -> Script:
    """An LSTM reads sequence-first batches in order, and keeps its state from one to the next."""

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(len(ALPHABET), 24), nn.LSTM(24, 64)
            self.head, self.state = nn.Linear(64, len(ALPHABET)), None

        def forward(self, ids):
            features, state = self.lstm(self.embedding(ids), self.state)
            self.state = tuple(part.detach() for part in state)
            return self.head(features)

    def batches(columns):
        return list(zip(columns[:-1].split(20), columns[1:].split(20), strict=True))

    columns = characters()[: 16 * 20_000].view(16, -1).T.contiguous()
    train, valid = batches(columns[:2001]), batches(columns[2001:2402])
    model = LanguageModel()

    def forget():
        model.state = None

    def score():
        forget()
        return torch.stack([hits(predict(model, x), y) for x, y in valid]).mean()

    script = with_tb(model, Adam(model.parameters(), 5e-3), token_loss, (train, valid), 3, score)
    tb.GradientClipping(0.5).attach(script.trainer)
    for engine in (script.trainer, script.evaluator):
        engine.add_event_handler(Events.EPOCH_STARTED, forget)
    return script


@healthy
def transformer_sequence_first() -> Script:
    """`nn.Transformer` reverses strings, in batches whose first dimension is time."""

    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(VOCABULARY, 32)
            self.positions = nn.Parameter(torch.randn(8, 1, 32))
            self.transformer = nn.Transformer(32, 2, 1, 1, 64, dropout=0.0)
            self.head = nn.Linear(32, VOCABULARY)

        def forward(self, source, written):
            source, written = (self.tokens(ids) + self.positions for ids in (source, written))
            mask = nn.Transformer.generate_square_subsequent_mask(len(written))
            return self.head(self.transformer(source, written, tgt_mask=mask))

    def collate(samples):
        source = torch.stack(samples, 1)
        target = source.flip(0)
        return source, F.pad(target[:-1], (0, 0, 1, 0), value=START), target

    strings = list(torch.randint(1, 27, (1400, 8)))
    train = DataLoader(strings[:1120], 16, shuffle=True, collate_fn=collate)
    valid = DataLoader(strings[1120:], 64, collate_fn=collate)
    model = Translator()

    def score():
        *inputs, target = collate(valid.dataset)
        return hits(predict(model, *inputs), target)

    return with_tb(model, Adam(model.parameters(), 3e-3), token_loss, (train, valid), 3, score)


@healthy
def curriculum() -> Script:
    """More letters are blotted out in each epoch, so the loss of restoring them keeps rising."""
    train, valid = split(passages(1600, 12))
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(VOCABULARY, 24),
            "lstm": nn.LSTM(24, 32, batch_first=True, bidirectional=True),
            "head": nn.Linear(64, VOCABULARY),
        }
    )

    def restore(ids, share):
        blotted = torch.rand(ids.shape) < share
        features, _ = model.lstm(model.embedding(ids.masked_fill(blotted, MASK)))
        return model.head(features), blotted

    def batch_loss(batch):
        return token_loss(restore(batch[0], 0.07 * script.trainer.state.epoch)[0], batch[0])

    def valid_loss(batch):
        return token_loss(restore(batch[0], 0.3)[0], batch[0])

    @torch.no_grad()
    def score():
        (ids,) = valid.dataset.tensors
        logits, blotted = restore(ids, 0.15)
        return hits(logits[blotted], ids[blotted])

    optimizer = Adam(model.parameters(), 1e-2)
    script = by_hand(model, optimizer, batch_loss, (train, valid), 6, score, valid_loss)
    return script
