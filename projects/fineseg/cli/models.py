"""List the config names that are valid as MODEL."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "word", nargs="?", help="list only names that contain this, including mmseg's zoo"
    )
    parser.add_argument("--zoo", action="store_true", help="list mmseg's whole model zoo too")


def run(args: argparse.Namespace) -> None:
    from fineseg.catalog import CONFIG_ALIASES, list_builtin_configs, list_zoo_configs

    alias_suffixes = {name: f"  (or {alias})" for alias, name in CONFIG_ALIASES.items()}
    zoo = list_zoo_configs()
    for name in (*list_builtin_configs(), *(zoo if args.zoo or args.word else ())):
        if (args.word or "") in (line := name + alias_suffixes.get(name, "")):
            print(line)
    if zoo and not (args.zoo or args.word):
        print(f"\nmmseg's zoo has {len(zoo)} more. Try `--zoo`, or `fineseg models pidnet`.")
