"""Opening a link that has a token in it."""

import html
import os
import threading
import webbrowser
from contextlib import ExitStack

from gpuferry.core.system import files
from gpuferry.plan import homes


def open_privately(link: str, stack: ExitStack) -> None:
    """Open a link in the browser through a private file, since anyone can read a command line."""
    page = files.private_folder(homes.cache_folder()) / f"link-{os.getpid()}.html"
    page.touch(0o600)
    page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">')
    stack.callback(page.unlink, missing_ok=True)
    threading.Thread(target=webbrowser.open, args=[page.absolute().as_uri()], daemon=True).start()
