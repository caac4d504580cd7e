"""Where a key applies."""

from .schema import Condition

TRAIN_SPLIT = Condition("in tasks with a train split", lambda c: not c.task_spec.annotations)
LYRICS = Condition("in lyrics tasks", lambda c: c.task_spec.annotations)
MONOLINGUAL = Condition("in `ml-superb-mono` tasks", lambda c: c.task_spec.is_monolingual)
TEST_SETS = Condition("with `test_sets`", lambda c: c.test_sets)

UPSTREAM = Condition("with a head that uses an upstream", lambda c: c.head_spec.uses_upstream)
NETWORK = Condition("with a trained or fitted head", lambda c: c.head_spec.is_network)
FED = Condition("with a trained, fitted or zero-shot head", lambda c: c.head_spec.is_fed)
TRAINED = Condition("with a head trained by gradient", lambda c: c.head_spec.kind == "trained")
EMBEDDING = Condition("with a head that gives an embedding", lambda c: c.head_spec.embeds)
MIXED = Condition("with a head on the mix of states", lambda c: not c.head_spec.all_states)
CLASSIFIER = Condition(
    "with a classifier, as CTC and lyrics take clips whole",
    lambda c: TRAIN_SPLIT.holds(c) and not c.head_spec.writes_tokens,
)
TRAINING_WINDOWS = Condition(
    "with a trained or fitted classifier", lambda c: NETWORK.holds(c) and CLASSIFIER.holds(c)
)
TRAINED_CLASSIFIER = Condition(
    "with a classifier trained by gradient", lambda c: TRAINED.holds(c) and CLASSIFIER.holds(c)
)
FRAME_CLASSIFIER = Condition(
    "with a classifier that is trained on frames",
    lambda c: TRAINED_CLASSIFIER.holds(c) and MIXED.holds(c) and not c.head_spec.pools_first,
)
FITTED_INPUT = Condition(  # nothing would learn the weights of a mix
    "with a fitted head, `pca` or `units`",
    lambda c: MIXED.holds(c) and (c.head_spec.kind == "fitted" or c.pca or c.units),
)
MAY_HAVE_CLASSIFIER = Condition(
    "with `lda` or `codebook` on one `hf:` checkpoint",
    lambda c: c.head_spec.takes_classifier and c.encoder_card.may_have_classifier,
)
UNNORMED = Condition(
    "for MFCC, PLLR and joined upstreams", lambda c: c.card and c.card.stays_unnormed
)

FINETUNED = Condition("when finetuning", lambda c: not c.frozen)
FULL = Condition("with `tuning=full`", lambda c: c.tuning == "full")
LORA = Condition("with `tuning=lora`", lambda c: c.tuning == "lora")
WARMING_UP = Condition("with `train.warmup_epochs`", lambda c: c.train.warmup_epochs)
HEAD_FIRST = Condition("with `train.head_first`", lambda c: c.train.head_first)
RISING = Condition("with `train.lr_warmup`", lambda c: c.train.lr_warmup)
FALLING = Condition("with `train.lr_decay`", lambda c: c.train.lr_decay)
AAM = Condition("with `aam.margin`", lambda c: c.aam.margin is not None)
UPSAMPLED = Condition("with `train.sampler=upsample`", lambda c: c.train.sampler == "upsample")
BUDGETED = Condition("with `train.updates`", lambda c: c.train.updates)
SORTED = Condition("with `train.sampler=sorted`", lambda c: c.train.sampler == "sorted")
ON_SLURM = Condition("with `launcher=slurm`", lambda c: c.launcher == "slurm")
HERE = Condition("with `launcher=local`", lambda c: c.launcher == "local")
TRACKED = Condition("with a `wandb.mode`", lambda c: c.wandb.mode != "disabled")
CORRUPTED = Condition("with `augment`", lambda c: c.augment not in (None, "none"))
