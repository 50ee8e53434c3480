"""Many runs in order: where each case turned slower, faster, failing or flaky."""
