"""Stock models with their own kinds of loss, and subclasses of the Trainer."""

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from torch.utils.data import DataLoader
from transformers_cases import make_trainer, train, trainer_class

from common import VOCABULARY, Stream, on_all_ranks, pad, refused, texts, weights

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def adapted(job, kind):
    if job.is_stock:
        return kind
    from allstep.transformers import adapt

    return adapt(kind)


def arguments(job, kind=hf.TrainingArguments, **options):
    return kind(
        job.folder,
        per_device_train_batch_size=job.batch,
        per_device_eval_batch_size=job.batch,
        optim="sgd",
        learning_rate=0.1,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )


def made(kind, config):
    torch.manual_seed(0)
    model = kind(config).double()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    return model


def logged(trainer, *names):
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    trainer.evaluate()
    history = trainer.state.log_history
    return {name: [entry[name] for entry in history if name in entry] for name in names}


def stock_models(job):
    """Each with a function from a row's padded tokens to its sample."""
    noise = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=noise)

    pretraining = hf.BertConfig(vocab_size=VOCABULARY, **SIZES)
    yield (
        made(hf.BertForPreTraining, pretraining),
        lambda row: {
            "input_ids": row.clamp(min=0),
            "labels": row,
            "next_sentence_label": row[0] % 2,
        },
    )
    segmentation = hf.SegformerConfig(
        **{"num_labels": VOCABULARY, "num_encoder_blocks": 1, "decoder_hidden_size": 8},
        **{name: [1] for name in ("depths", "sr_ratios", "num_attention_heads", "mlp_ratios")},
        **{"hidden_sizes": [8], "patch_sizes": [3], "strides": [2], "drop_path_rate": 0.0},
    )
    yield (
        made(hf.SegformerForSemanticSegmentation, segmentation),
        lambda row: {"pixel_values": random(3, 4, 12), "labels": (row % 355).repeat(4, 1)},
    )
    for reduction in ("mean", "sum") if job.device.type != "standin" else ():
        speech = hf.Wav2Vec2Config(
            **{"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (2,), "layerdrop": 0.0},
            **{"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1},
            **{"apply_spec_augment": False, "mask_time_prob": 0.0, "attention_dropout": 0.0},
            **{"vocab_size": VOCABULARY, "ctc_loss_reduction": reduction, **SIZES},
        )
        yield (
            made(hf.Wav2Vec2ForCTC, speech),
            lambda row: {"input_values": random(64), "labels": row},
        )


def case_stock_models_need_no_weight(job):
    results = []
    for model, sample_of in stock_models(job):
        samples = [*map(sample_of, pad(texts(13))["labels"])]
        trainer = trainer_class(job)(model, arguments(job), None, samples, samples[:10])
        results += [logged(trainer, "loss", "eval_loss"), weights(model)]
    return results


def case_seq2seq(job):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model, kind = made(hf.T5ForConditionalGeneration, config), hf.Seq2SeqTrainer
    if not job.is_stock:
        from allstep.transformers import Seq2SeqTrainer as kind
    options = {"predict_with_generate": True, "generation_max_length": 13}
    given = arguments(job, hf.Seq2SeqTrainingArguments, gradient_accumulation_steps=2, **options)
    trainer = kind(model, given, pad, texts(13), texts(10, seed=1))
    figures, result = logged(trainer, "loss", "eval_loss"), trainer.predict(texts(7, seed=2))
    return figures, weights(model), torch.tensor(result.predictions), result.metrics["test_loss"]


def case_trl_with_peft(job):
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="2")
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = datasets.Dataset.from_list([{"input_ids": it["input_ids"].tolist()} for it in texts(19)])
    model = made(hf.LlamaForCausalLM, hf.LlamaConfig(vocab_size=VOCABULARY, **SIZES))
    options = {"bf16": False, "gradient_accumulation_steps": 2}
    trainer = adapted(job, trl.SFTTrainer)(
        model=model,
        args=arguments(job, trl.SFTConfig, **options),
        train_dataset=rows,
        eval_dataset=rows.select(range(10)),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
    )
    names = "loss", "num_tokens", "mean_token_accuracy", "eval_loss", "eval_mean_token_accuracy"
    return logged(trainer, *names), weights(trainer.model)


def case_a_subclass_with_its_own_loader_and_steps(job):
    seen = []

    class Theirs(hf.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, job.batch, collate_fn=pad)

        def get_batch_samples(self, *args):
            batches, items = super().get_batch_samples(*args)
            seen.extend(batches)
            return batches, items

    result = train(job, kind=adapted(job, Theirs), gradient_accumulation_steps=2)
    return result, len(seen)


class Tokens(torch.nn.Module):
    def __init__(self, ignores):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.ignores = torch.nn.Embedding(VOCABULARY, VOCABULARY).double(), ignores

    def forward(self, input_ids, labels):
        targets = labels.roll(1, 1).flatten()
        targets = targets if self.ignores else targets.clamp(min=0)
        return {"loss": F.cross_entropy(self.table(input_ids).flatten(0, 1), targets)}


def case_a_compiled_model_has_its_rule_checked(job):
    def trainer(model):
        batch = pad(texts(30))
        rows = zip(batch["input_ids"], batch["labels"], strict=True)
        samples = [{"input_ids": ids, "labels": labels} for ids, labels in rows]
        given = arguments(job, torch_compile_backend="aot_eager")
        return trainer_class(job)(model, given, None, samples, samples[:6])

    model = Tokens(ignores=True)
    figures = logged(trainer(model), "loss", "eval_loss")
    if not job.is_stock:
        with refused(r"(?s)not in proportion.*overriding loss_weight"):
            trainer(Tokens(ignores=False)).train()
    return figures, weights(model)


class ShufflesItself(Stream):
    def __iter__(self):
        return (self.samples[at] for at in torch.randperm(len(self.samples)))


def case_a_stream_that_shuffles_itself(job):
    loader = make_trainer(
        job, samples=ShufflesItself(texts(18)), max_steps=3
    ).get_train_dataloader()
    rows = [row[row > 0].tolist() for batch in loader for row in batch["input_ids"].cpu()]
    return sorted(on_all_ranks(job, rows))


def case_the_collectives_and_their_timeout(job):
    """On two CPU ranks the arguments have started Gloo."""
    if not job.is_stock:
        with refused("auto_find_batch_size"):
            make_trainer(job, auto_find_batch_size=True)
    trainer = make_trainer(job, ddp_timeout=7200, eval_use_gather_object=True)
    if not job.is_stock:
        assert torch.distributed.get_backend() == "allstep"
        backend = torch.distributed.group.WORLD._get_backend(job.device)
        assert backend.options._timeout.total_seconds() == 7200
    names = "eval_loss", "eval_rows", "eval_accuracy"
    return [[figures[name] for name in names] for figures in map(trainer.evaluate, [None] * 2)]
