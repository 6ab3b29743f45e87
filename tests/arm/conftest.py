from tests.arm import emulator

collect_ignore_glob = [] if emulator.CORE else ["*"]
