from meshplan.cli.main import start

start()
