import sys

from trainboost_cli.main import main

sys.exit(main())
