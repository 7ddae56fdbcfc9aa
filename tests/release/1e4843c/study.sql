BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE speedy_runs (
	"key" VARCHAR(32) NOT NULL, 
	format INTEGER NOT NULL, 
	record TEXT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "speedy_runs" VALUES('c0d77df24a916ae66f0f8888f045335b',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.003203125, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 0, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 2.0161869525909424, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 822747136, "setup_seconds": 0.05746533700016698, "train_seconds": 0.04971227400005773, "eval_seconds": 0.00870505999978377, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.107006311416626, "train_accuracy": 0.21875, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.026570283000182826}, {"epoch": 2.0, "train_loss": 1.0921814441680908, "train_accuracy": 0.34375, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.04971227400005773}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('0ecb010162ec45e79c94b36700c1343a',1,'{"diverged": "the loss became nan; lower --lr, or try --precision fp32", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 1000000000.0, "lr": 1000000000.0, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 1000000000.0, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 0}');
INSERT INTO "speedy_runs" VALUES('50c6acd9b791d8e41868b61413abe41b',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.003203125, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 1, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.1337515115737915, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 822747136, "setup_seconds": 0.05654010200009907, "train_seconds": 0.04693192700005966, "eval_seconds": 0.006118016999835163, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.1070938110351562, "train_accuracy": 0.3125, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.02460350199999084}, {"epoch": 2.0, "train_loss": 1.101731300354004, "train_accuracy": 0.25, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.04693192700005966}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('d8cf857d025413fbe40455d1964b76d8',1,'{"diverged": "the loss became nan; lower --lr, or try --precision fp32", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 1000000000.0, "lr": 1000000000.0, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 1000000000.0, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 1}');
INSERT INTO "speedy_runs" VALUES('97c28a637104fc79af94802f4ed82e57',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.0015184887419168458, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 0, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.1186398267745972, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 843911168, "setup_seconds": 0.06457664699996712, "train_seconds": 0.04981511500000124, "eval_seconds": 0.006155707000061739, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.107006311416626, "train_accuracy": 0.21875, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.027125453000053312}, {"epoch": 2.0, "train_loss": 1.1136856079101562, "train_accuracy": 0.25, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.04981511500000124}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('b1556159881f6d1d6c53d41d50a78559',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.00023751000675533207, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 1, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.097612977027893, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 844042240, "setup_seconds": 0.05145880000009129, "train_seconds": 0.0451824960000522, "eval_seconds": 0.0062458269999297045, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.1070938110351562, "train_accuracy": 0.3125, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.02342723600008867}, {"epoch": 2.0, "train_loss": 1.106226921081543, "train_accuracy": 0.28125, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.0451824960000522}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('0664a945633f4e8a65670a829d386e8a',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.0015184887419168458, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 1000000, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.0978323221206665, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 844435456, "setup_seconds": 0.058853792000036265, "train_seconds": 0.05076232200008235, "eval_seconds": 0.007020449000037843, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.122819185256958, "train_accuracy": 0.34375, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.02651110100009646}, {"epoch": 2.0, "train_loss": 1.0958120822906494, "train_accuracy": 0.34375, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.05076232200008235}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('ce7cd1cb1c323242c59c1bfa24f6f9ed',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.0015184887419168458, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 1000001, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.1068302392959595, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 844435456, "setup_seconds": 0.05329269999992903, "train_seconds": 0.02996132399994167, "eval_seconds": 0.0037414379999063385, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.1073544025421143, "train_accuracy": 0.21875, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.015950280999959432}, {"epoch": 2.0, "train_loss": 1.1071455478668213, "train_accuracy": 0.28125, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.02996132399994167}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('b4e24ba6e7f7e20b364f964ef6bdc426',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.0015184887419168458, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 2000000, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.100306510925293, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 844435456, "setup_seconds": 0.03128055800016227, "train_seconds": 0.029914376000078846, "eval_seconds": 0.0035548490000110178, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.0941450595855713, "train_accuracy": 0.40625, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.016121342000133154}, {"epoch": 2.0, "train_loss": 1.1021485328674316, "train_accuracy": 0.25, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.029914376000078846}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
INSERT INTO "speedy_runs" VALUES('9fc7ed35c11727aa380ce81babf259a6',1,'{"format": 1, "recipe": "speedy", "hyp": {"epochs": 2.0, "batch_size": 16, "validation": 0.1, "subset": 1.0, "sample_share": 1.0, "full_epochs": 2, "hard_examples": false, "translate": 2, "mirror": true, "alternate_mirror": false, "cutmix": 3, "cutmix_epochs": 5.0, "brightness": 0.0, "contrast": 0.0, "start_scale": 1.0, "grow_until": 0.62, "width": 4, "widen_second": 1.0, "widen_third": 1.0, "activation": "gelu", "residual": true, "whiten": true, "whiten_eps": 0.01, "whiten_images": 0, "both_signs": false, "stem_bias_steps": 7, "dirac": false, "unit_head": false, "logit_scale": 0.1111111111111111, "bn_momentum": 0.5, "pnorm": false, "label_smoothing": 0.2, "loss_scale": 512.0, "lr": 0.0015184887419168458, "bias_lr": 0.15375, "momentum": 0.85, "weight_decay": 2.16931640625e-06, "warmup": 0.23, "decay_until": 1.0, "final_lr_ratio": 0.05, "muon": false, "muon_lr": 0.16, "muon_momentum": 0.655, "muon_rescale": true, "ema_epochs": 10.0, "ema_every": 5, "ema_decay": 0.7737809374999998, "ema_warmup": 3.0, "tta": 2, "tta_share": 1.0, "channels_last": true, "trim": true, "fold": true, "mask_pool": true}, "seed": 2000001, "accuracy": 0.3333333333333333, "accuracy_no_tta": 0.3333333333333333, "test_loss": 1.0996909141540527, "split": "validation", "steps": 4, "flops": 21193728, "peak_memory_bytes": 844435456, "setup_seconds": 0.030604290000155743, "train_seconds": 0.028417075999868757, "eval_seconds": 0.003379408999990119, "compiled": false, "compile_seconds": 0.0, "notes": [], "data": "set.npz", "data_hash": "5a348a32f24263bf75b74859e9686728", "classes": ["0", "1", "2"], "train_examples": 42, "test_examples": 6, "image_shape": [3, 20, 20], "scale": [[127.23124694824219, 127.77262115478516, 127.38428497314453], [74.19921112060547, 73.62615966796875, 74.38656616210938]], "device": "cpu", "precision": "fp32", "history": [{"epoch": 1.0, "train_loss": 1.102097511291504, "train_accuracy": 0.375, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.015519271999892226}, {"epoch": 2.0, "train_loss": 1.1029143333435059, "train_accuracy": 0.25, "test_loss": null, "accuracy_no_tta": null, "train_seconds": 0.028417075999868757}], "custom": false, "versions": {"python": "3.11.7", "torch": "2.14.1+cu130"}, "source_hash": "fde4d661e0ce6a38"}');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'a055c16763db287744a8a7bdf6bba8fe');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'lr',1.5184887419168457967e-03,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 0.01, "log": true}}');
INSERT INTO "trial_params" VALUES(2,2,'lr',2.37510006755332073657e-04,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 0.01, "log": true}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,3.33333333333333314829e-01,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,3.33333333333333314829e-01,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 22:22:13.381829','2026-12-25 22:22:13.587669');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-25 22:22:13.617383','2026-12-25 22:22:13.764510');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
