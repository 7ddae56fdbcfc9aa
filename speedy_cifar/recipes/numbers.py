"""The keys that the workbench adds to `hyp`, and each recipe's values. Comments become --help."""

from speedy_cifar.scripts import Hyp

KEYS: Hyp = {  # with these values, a run is the script's own
    "validation": 0.0,  # score on this fraction of the training set, and not on the test set
    "subset": 1.0,  # train on this fraction of the training set
    "sample_share": 1.0,  # later epochs draw this fraction of the images, in smaller batches
    "full_epochs": 2,  # epochs that see every image first, to learn which are hard
    "hard_examples": False,  # draw images by their last error, not uniformly
    "alternate_mirror": False,  # never show an image the same way round twice running
    "brightness": 0.0,  # add up to this much to an image, in standard deviations
    "contrast": 0.0,  # multiply an image by 1 plus or minus up to this much
    "start_scale": 1.0,  # start on images this much smaller, which are cheaper; 1 is off
    "grow_until": 0.62,  # fraction of the run after which images have their full size
    "whiten_images": 0,  # images that the whitening is fitted to; 0 is all
    "both_signs": False,  # each whitening filter and its negative, in place of a projection
    "stem_bias_steps": 7,  # steps for which those filters' bias learns
    "dirac": False,  # convolutions start as the identity, so depth does not slow the start
    "unit_head": False,  # the head starts at a std of 1 and averages over its inputs
    "decay_until": 1.0,  # fraction of the run after which the learning rate has stopped falling
    "muon": False,  # orthogonalise the updates of the convolutions
    "muon_lr": 0.16,  # Muon's peak learning rate
    "muon_momentum": 0.655,  # Muon's Nesterov momentum
    "muon_rescale": True,  # pull Muon's weights back to a fixed norm, so its rate holds
    "tta_share": 1.0,  # only this least confident fraction of the images gets the extra views
    "channels_last": True,  # the layout that tensor cores read
    "graphs": True,  # on CUDA, record the net's passes once for each shape, and replay them
    "fused": True,  # on CUDA, run what lies between the convolutions as a few Triton kernels
    "winograd": True,  # on a CPU in fp32, compute wide convolutions with fewer products
    "packing": True,  # on a CPU with AMX in bf16, convolve small maps many images at a time
}

RECIPES: dict[str, Hyp] = {  # each overrides the script's `hyp` and the keys above
    "speedy": {},
    "fast": {
        "epochs": 12.0,  # ten of them see half the set, so the work is that of seven
        "batch_size": 1536,  # fewer, larger steps spread Muon's fixed cost
        "sample_share": 0.5,  # most images are soon learnt, and teach little after that
        "hard_examples": True,  # so the half that is drawn is the half that is still wrong
        "alternate_mirror": True,  # in so few epochs, chance would leave some sides unseen
        "cutmix": 0,  # the run ends before the net overfits
        "brightness": 0.14,  # variety for one multiply-add
        "contrast": 0.13,  # the record's tuned value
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
        "loss_scale": 0.0,  # 0 means the batch size, so a half batch pulls as hard as a full one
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
    "epochs": 28.0,  # a run that is a fifth shorter averages just under 95%
    "cutmix": 6,  # without it, a run this long learns its images by heart
    "label_smoothing": 0.2,  # it has the time to grow overconfident, too
    "ema_epochs": 1.75,  # the same share of the run as in `fast`
    "width": 96,  # half as wide again, in every group
    "translate": 3,  # more variety, as each image is seen more often
    "cutmix_epochs": 28.0,  # the whole run: hard examples come round in most epochs
    "muon_lr": 0.19,  # between two rates that validation could not tell apart
}
TARGETS = {"speedy": 0.94, "fast": 0.94, "95": 0.95}  # the accuracy that each recipe aims at
