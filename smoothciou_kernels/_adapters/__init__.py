"""What the adapters share. A patched model must give stock's result or an error, and open without this package.

attach.py puts our loss on one model, and leaves it out of that model's pickles. Before ours stands in for a library's
loss, two checks must pass. scanner.py shows that the code is the library's own, which finds a user's edit even if it
acts only on some batches. verify.py compares the results on a sample batch, which finds a release that we do not know.
"""
