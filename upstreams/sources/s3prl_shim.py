"""What s3prl needs in order to import beside a current torchaudio. No installed file is edited."""

import importlib
import sys
from types import ModuleType


def import_hub() -> ModuleType:
    try:
        torchaudio = importlib.import_module("torchaudio")
    except OSError:
        # Its wheels link CUDA, which a CPU torch lacks; s3prl uses only its Python parts.
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchaudio"]:
            del sys.modules[name]
        _stand_in(
            "torchaudio._extension.utils",
            _load_lib=lambda name: False,
            _check_cuda_version=lambda: None,
            _init_dll_path=lambda: None,
        )
        torchaudio = importlib.import_module("torchaudio")
    # Both are gone from torchaudio. s3prl asks for them on import, and no upstream uses them.
    vars(torchaudio).setdefault("set_audio_backend", lambda name: None)
    if not hasattr(torchaudio, "sox_effects"):
        _stand_in("torchaudio.sox_effects", apply_effects_tensor=None, apply_effects_file=None)
    return importlib.import_module("s3prl.hub")


def _stand_in(name: str, **members: object) -> None:
    vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
