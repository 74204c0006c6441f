"""`ferry completion`, which prints a shell's completion script."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, jobs and targets.

    \b
        eval "$(ferry completion bash)"    # in ~/.bashrc; zsh alike
        ferry completion fish | source     # in config.fish
    """
    completer = get_completion_class(shell)
    assert completer
    print(completer(context.find_root().command, {}, "ferry", "_FERRY_COMPLETE").source())
