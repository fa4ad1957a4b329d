"""Stock models get one process's gradient and loss on uneven shares, with no weight anywhere."""

import allstep
import pytest
import torch
import torchvision
import transformers as tf
from support.losses import Pair, gradients
from torch import nn
from torch.nn import functional as F

SMALL = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


def text(rows):
    ids = torch.randint(3, 20, (rows, 7))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(rows, 7) > 0.6, -100)}


def sentence_pairs(rows):
    return text(rows) | {"next_sentence_label": torch.randint(2, (rows,))}


def questions(rows):
    """An answer beyond the text is ignored."""
    start, end = torch.randint(10, (2, rows))
    return {"input_ids": text(rows)["input_ids"], "start_positions": start, "end_positions": end}


def speech(rows):
    return {"input_values": torch.randn(rows, 400), "labels": text(rows)["labels"]}


def scenes(rows):
    labels = torch.randint(3, (rows, 32, 32)).masked_fill(torch.rand(rows, 32, 32) > 0.5, 255)
    return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": labels}


def patches(rows):
    return {"pixel_values": torch.randn(rows, 3, 8, 8), "noise": torch.rand(rows, 16)}


def pictures(rows):
    return {"x": torch.randn(rows, 3, 32, 32), "labels": torch.randint(3, (rows,))}


def wav2vec2(reduction):
    layers = {"conv_dim": [4], "conv_kernel": [8], "conv_stride": [8]}
    return tf.Wav2Vec2ForCTC(
        tf.Wav2Vec2Config(
            **SMALL, **layers, num_conv_pos_embedding_groups=2, ctc_loss_reduction=reduction
        )
    )


def segformer():
    config = tf.SegformerConfig(
        num_labels=3,
        depths=[1] * 4,
        hidden_sizes=[8] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
    )
    return tf.SegformerForSemanticSegmentation(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    return tf.BartForConditionalGeneration(tf.BartConfig(vocab_size=20, d_model=8, **both))


def masked_autoencoder():
    decoder = {f"decoder_{key}": n for key, n in SMALL.items() if key != "vocab_size"}
    return tf.ViTMAEForPreTraining(tf.ViTMAEConfig(**SMALL, **decoder, image_size=8, patch_size=2))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3)
        self.net.layer3 = self.net.layer4 = nn.Identity()
        self.net.fc = nn.Linear(128, 3)

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels, label_smoothing=0.1)}


def gpt2():
    return tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    )


MODELS = {
    "GPT-2": (gpt2, text),
    "Llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL)), text),
    "T5": (t5, text),
    "BART": (bart, text),
    "BertForPreTraining": (lambda: tf.BertForPreTraining(tf.BertConfig(**SMALL)), sentence_pairs),
    "BertForQuestionAnswering": (
        lambda: tf.BertForQuestionAnswering(tf.BertConfig(**SMALL)),
        questions,
    ),
    "Wav2Vec2, mean": (lambda: wav2vec2("mean"), speech),
    "Wav2Vec2, sum": (lambda: wav2vec2("sum"), speech),
    "Segformer": (segformer, scenes),
    "ViTMAE": (masked_autoencoder, patches),
    "ResNet": (ResNet, pictures),
}
# These compute their loss, or their norms, in float32 whatever the model's type.
ROUNDED = {"GPT-2", "Llama", "T5", "Wav2Vec2, mean", "Wav2Vec2, sum"}


def without_dropout(model):
    for module in model.double().eval().modules():
        module.training = isinstance(module, nn.BatchNorm2d)
    return model


def flat(model):
    return torch.cat([gradient.flatten() for gradient in gradients(model).values()])


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model_matches_one_process(cpu_group, rows, uneven, name):
    make, draw = MODELS[name]
    pair = Pair(cpu_group, lambda: without_dropout(make()), prepare=allstep.SyncBatchNorm.convert)
    torch.default_generator.manual_seed(1)
    batch = {
        key: it.double() if it.is_floating_point() else it for key, it in draw(2 * rows).items()
    }
    own = slice(2 * uneven.start, 2 * uneven.stop)

    pair.replica.backward(pair.model(**{key: it[own] for key, it in batch.items()})["loss"])
    loss = pair.twin(**batch)["loss"]
    loss.backward()
    tolerance = 1e-6 if name in ROUNDED else 1e-11
    assert (flat(pair.model) - flat(pair.twin)).norm() < tolerance * flat(pair.twin).norm()
    assert pair.replica.last_step.loss.item() == pytest.approx(loss.item(), rel=tolerance)
