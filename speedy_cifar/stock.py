"""Our own main.py as a module. It has this name wherever its file is, so that its nets pickle."""

from speedy_cifar.scripts import stock_path

__file__ = str(stock_path())
exec(compile(stock_path().read_bytes(), __file__, "exec"))
