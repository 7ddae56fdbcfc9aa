# ---- Settings. Hack here: in main.py every key is a flag, and its comment is the flag's help -----

from __future__ import annotations

from typing import Any

Hyp = dict[str, Any]

hyp: Hyp = {
    # Data
    "epochs": 12.6,  # passes over the training set; fractions count
    "batch_size": 1024,  # large enough to fill an A100
    "validation": 0.0,  # hold out this share of the training set and score on it, not the test set
    "subset": 1.0,  # train on this share of the training set
    "sample_share": 1.0,  # [fast] later epochs draw this share of the images, in smaller batches
    "full_epochs": 2,  # [fast] epochs that see every image first, to learn which are hard
    "hard_examples": False,  # [fast] draw images by their last error, not uniformly
    # Augmentation
    "translate": 2,  # crops shift by up to this many pixels, over a reflected border
    "mirror": True,  # flip left to right, also in TTA; turn it off for digits and text
    "alternate_mirror": False,  # [fast] never show an image the same way round twice running
    "cutmix": 3,  # side of the square pasted in from another image; 0 is off
    "cutmix_epochs": 5.0,  # CutMix waits for the last epochs, when the net starts to overfit
    "brightness": 0.0,  # [fast] add up to this much to an image, in standard deviations
    "contrast": 0.0,  # [fast] multiply an image by 1 plus or minus up to this much
    "start_scale": 1.0,  # [fast] start on images this much smaller, which are cheaper; 1 is off
    "grow_until": 0.62,  # [fast] share of the run after which images have their full size
    # Network
    "width": 64,  # channels of the first group
    "widen_second": 4.0,  # the second group is this many times as wide
    "widen_third": 8.0,  # the third group is this many times as wide as the first
    "activation": "gelu",  # gelu or silu, in the groups
    "residual": True,  # a shortcut round each group's second convolution
    "whiten": True,  # decorrelate 2x2 patches, so that SGD learns every direction equally fast
    "whiten_eps": 0.01,  # keeps the weakest directions, mostly noise, from being blown up
    "whiten_images": 0,  # images that the whitening is fitted to; 0 is all
    "both_signs": False,  # [fast] each whitening filter and its negative, in place of a projection
    "stem_bias_steps": 7,  # [fast] steps for which those filters' bias learns
    "dirac": False,  # [fast] convolutions start as the identity, so depth does not slow the start
    "unit_head": False,  # [fast] the head starts at deviation 1 and averages over its inputs
    "logit_scale": 1 / 9,  # small logits keep the first steps calm
    "bn_momentum": 0.5,  # high, because the weights move fast
    "pnorm": False,  # hold the rows of the projection and of the head at a fixed p-norm
    # Optimisation
    "label_smoothing": 0.2,  # stops easy images from pushing their logits ever further
    "loss_scale": 512.0,  # scale the summed loss to a batch of this size; 0 is `batch_size`
    "lr": 1.64 / 512,  # SGD's peak rate for weights
    "bias_lr": 48 * 1.64 / 512,  # biases set how sparse the activations are, and must move far
    "momentum": 0.85,  # SGD's Nesterov momentum
    "weight_decay": 1.05 * 6.45e-4 * 1.64 / 512,  # shrinkage for each image seen at the peak rate
    "warmup": 0.23,  # share of the run in which the rate climbs to its peak
    "decay_until": 1.0,  # share of the run after which the rate has stopped falling
    "final_lr_ratio": 0.05,  # the last rate over the peak; the EMA does the rest of the settling
    "muon": False,  # [fast] orthogonalise the updates of the convolutions
    "muon_lr": 0.16,  # [fast] Muon's peak rate
    "muon_momentum": 0.655,  # [fast] Muon's Nesterov momentum
    "muon_rescale": True,  # [fast] pull Muon's weights back to a fixed norm, so its rate holds
    "ema_epochs": 10.0,  # Lookahead-EMA runs for this many last epochs; 0 is off
    "ema_every": 5,  # steps between blends
    "ema_decay": 0.95**5,  # the average's share in the last blend
    "ema_warmup": 3.0,  # earlier blends scale that share by progress to this power; 0 is off
    # Evaluation
    "tta": 2,  # views of a test image: 1, 2 (its mirror too) or 6 (two shifts of both too)
    "tta_share": 1.0,  # [fast] only this least confident share of the images gets the extra views
    # Speed alone: these change a step's time, not its result. All but the first need Part 2
    "channels_last": True,  # the layout that tensor cores read
    "trim": True,  # on a CPU, skip the convolution outputs that the pool would drop
    "trim_on_gpu": False,  # trim there too, though a GPU's padding costs about what it saves
    "fold": True,  # run the whitening and the projection as one convolution
    "mask_pool": True,  # max-pool with a one-byte mask in place of int64 indices
    "graphs": True,  # on CUDA, record each shape of step once and replay it as one launch
    "fused": True,  # on CUDA, run what lies between the convolutions as a few Triton kernels
}

RECIPES: dict[str, Hyp] = {  # a run's settings are `hyp | RECIPES[name]`
    "speedy": {},
    "fast": {
        "epochs": 12.0,  # ten of them see half the set, so the work is that of seven
        "batch_size": 1536,  # fewer, larger steps spread Muon's fixed cost
        "sample_share": 0.5,  # most images are soon learnt, and teach little after that
        "hard_examples": True,  # so the half that is drawn is the half that is still wrong
        "alternate_mirror": True,  # in so few epochs, chance would leave some sides unseen
        "cutmix": 0,  # the run ends before the net overfits
        "brightness": 0.14,  # variety for nothing: it shares the scaling's multiply-add
        "contrast": 0.13,  # and so does this
        "start_scale": 0.75,  # a step at 24 pixels costs half of one at 32
        "widen_third": 4.0,  # a short run cannot make use of 512 channels
        "activation": "silu",  # the record's numbers were tuned with it
        "residual": False,  # the Dirac start does the shortcuts' job
        "dirac": True,  # the images reach the head from the first step
        "whiten_eps": 5e-4,  # whiten nearly in full, as no projection follows to rescale
        "whiten_images": 5000,  # plenty for a 12x12 matrix, and the fit is on the clock
        "both_signs": True,  # with nothing to learn in the stem, the backward pass ends sooner
        "unit_head": True,  # the scale that `lr` was tuned for
        "logit_scale": 1.0,  # that head's averaging keeps the logits small already
        "bn_momentum": 0.4434,  # the record's tuned value
        "label_smoothing": 0.09,  # a short run has little time to grow overconfident
        "loss_scale": 0.0,  # a half batch pulls as hard as a full one
        "lr": 0.5415,  # high, since the only weights left to SGD are the head's, of size 1
        "bias_lr": 0.0573,  # the record's tuned value
        "momentum": 0.825,  # the record's tuned value
        "weight_decay": 1.0418e-6,  # the record's; Muon's rescaling does most of this job
        "warmup": 0.0,  # Muon's updates have a fixed size, so the first cannot overshoot
        "decay_until": 0.91,  # the last steps stay at the lowest rate, for the EMA to average
        "muon": True,  # it needs far fewer steps than SGD
        "ema_epochs": 0.75,  # earlier weights are too poor to be worth averaging in
        "ema_every": 4,  # six blends in that time
        "ema_decay": 0.7,  # light enough for the last blends to count
        "ema_warmup": 0.0,  # it starts so late that it needs no ramp
        "tta": 6,  # extra views are cheaper than extra epochs
        "tta_share": 0.25,  # confident answers seldom change
    },
}
RECIPES["95"] = RECIPES["fast"] | {  # the same pieces, in a wider net and a longer run
    "epochs": 22.5,  # all that fits in 0.70 PFLOP, about half of airbench95's work
    "cutmix": 6,  # without it, a run this long learns its images by heart
    "label_smoothing": 0.2,  # it has the time to grow overconfident, too
    "ema_epochs": 1.5,  # the same share of the run as in `fast`
    "width": 96,  # half as wide again, in every group
    "translate": 3,  # more variety, as each image is seen more often
    "cutmix_epochs": 22.5,  # the whole run: hard examples come round in most epochs
    "muon_lr": 0.19,  # between two rates that validation could not tell apart
}
TARGETS = {"speedy": 0.94, "fast": 0.94, "95": 0.95}  # the accuracy that each recipe aims at
