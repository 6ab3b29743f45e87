from fxlower.executors.native import executor as native

collect_ignore_glob = [] if native.available() else ["*"]
