import { Widget } from '@lumino/widgets';

import { dtfIcon } from './icon';
import { Model } from './model';

/** The chosen cluster's dashboard page as a tab. It waits for a cluster if there is none. */
export class DashboardTab extends Widget {
  private readonly _frame = document.createElement('iframe');
  private readonly _notice = document.createElement('p');
  private _shown = '';

  constructor(private readonly _model: Model) {
    super();
    this.id = 'dtf-dashboard';
    this.title.label = this._frame.title = 'TensorFlow dashboard';
    this.title.icon = dtfIcon;
    this.title.closable = true;
    this.addClass('dtf-dashboard');
    this._notice.textContent =
      'The dashboard appears here once a Dask cluster is running.';
    this.node.append(this._notice, this._frame);
    _model.changed.connect(this._show, this);
    this._show();
    }

  protected onCloseRequest(): void {
    this.dispose();
  }

  private _show(): void {
    const { cluster, status } = this._model;
    // A slow answer must not blank a page that may still be working.
    if (cluster && (!status || status.state === 'unreachable') && this._shown) {
      return;
    }
    const url = status?.dashboard ?? '';
    const shown = url && `${cluster?.id} ${url}`;
    if (shown !== this._shown) {
      this._shown = shown;
      this._frame.src = url || 'about:blank';
    }
    this._notice.hidden = !!url;
    this._frame.hidden = !url;
  }
}
