"""Shell scripts, read by parsing. Nothing in them is ever run.

scanner.py and parser.py turn the text into the tree of syntax.py. A reader then walks that tree as bash
would, and is built in four layers: variables.py, flow.py, builtins.py and script.py. A value that only
running the script would give, such as a program's output, becomes a marker: see unknown.py.
"""
