from fxlower.executors import native

collect_ignore_glob = [] if native.available() else ["*"]
