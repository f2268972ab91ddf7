from tplocal.app.options import Model, Options, settings_from, with_options


@with_options
def serve(model: Model, options: Options) -> None:
    """Serve a model over an OpenAI-compatible API, without the terminal app."""
    from tplocal.app.headless import run_headless

    run_headless(settings_from(options, model))
